import json
import os
from typing import NamedTuple
from unittest.mock import patch

import pytest

from vllm_attn_plugin.cli.main import main


class CaseResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with patch.dict(os.environ):
            return CaseResult(main(list(map(str, arguments))), *capsys.readouterr())

    return run

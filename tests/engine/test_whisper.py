"""whisper-tiny in the real engine. Its decoder reads the audio through our cross attention."""

import wave
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.engines import TOLERANCE, dtype_for, engine
from tests.support.vendors import fused

pytest.importorskip("vllm")

MODEL, RATE = "openai/whisper-tiny", 16_000
PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def speech():
    """Synthesised by eSpeak NG: "Good morning. The weather is very nice today." """
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:
        return torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15


@torch.no_grad()
@pytest.mark.platform("ascend")
def test_transcribes_like_transformers(engine_kernel):
    from vllm import SamplingParams

    clips = [speech().numpy(), speech()[:RATE].numpy()]
    requests = [{"prompt": PROMPT, "multi_modal_data": {"audio": (clip, RATE)}} for clip in clips]
    with engine(MODEL, engine_kernel, max_model_len=448, max_num_seqs=4) as llm, fused(engine_kernel):
        outputs = llm.generate(requests, SamplingParams(temperature=0, logprobs=0), use_tqdm=False)
    answers = [output.outputs[0] for output in outputs]
    assert ["today" in answer.text for answer in answers] == [True, False]

    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    for clip, output, answer in zip(clips, outputs, answers, strict=True):
        assert "morning" in answer.text
        audio = processor(clip, sampling_rate=RATE, return_tensors="pt").input_features
        ids = torch.tensor([[*output.prompt_token_ids, *answer.token_ids[:-1]]])
        logits = reference(audio, decoder_input_ids=ids).logits[0, -len(answer.token_ids) :]
        expected, tokens = logits.log_softmax(-1).max(-1)
        assert tokens.tolist() == list(answer.token_ids)
        actual = [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
        assert actual == pytest.approx(expected.tolist(), abs=TOLERANCE[dtype_for(engine_kernel)])

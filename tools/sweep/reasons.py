"""What the docs page says in place of an error's own text. The first pattern that matches counts."""

NO_ATTENTION = "It has no attention"
REASONS = {
    # Why a reference is unread.
    "masks by hand|cannot be followed": "It is sparse: an indexer selects its keys as it runs",
    "does not use transformers' attention": NO_ATTENTION,
    "reference cannot be read: it raised": "Its reference raises under the tiny config",
    # Why a case did not run.
    "Sliding window for some but all": "vLLM rejects a Qwen2 language model with a window on some layers",
    "lacks the hyper-connections": "The CPU platform lacks its other parts, which only the tests supply",
    "topk_indices_buffer|sparse MLA backend|model's sparse attention": (
        "The CPU platform has no backend for its sparse attention"
    ),
    "CUDA|FlashInfer|module 'triton'|'function' object is not subscriptable|without Triton": (
        "vLLM's code for it needs CUDA or Triton"
    ),
    "Can't load (image processor|feature extractor)|Tokenizer not available|requires the timm": (
        "It needs a processor, tokenizer or package that the sweep lacks"
    ),
    r"no module or parameter named|not initialized from|any model weights|KeyError: '\w+\.|"
    "exceeds dimension size|size of tensor a": "vLLM cannot load the weights as transformers saves them",
    "Config' object has no attribute": "vLLM reads a field that transformers' config lacks",
    "not homogeneous across layers|'NoneType' and 'int'": "transformers rejects that override, or that null",
    "^transformers: ": "The sweep could not build a tiny model of it",
    "^vLLM: AssertionError": "An assertion in vLLM rejects the tiny model, its option or text-only input",
    "^vLLM: (ValueError|ValidationError|KeyError|RuntimeError)": "vLLM raises on the tiny model",
}

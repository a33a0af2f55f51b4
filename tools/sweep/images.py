"""A model whose image tokens see one another, asked about an image."""

import torch

from tests.support import tiny_models
from tests.support.engines import generation_error
from tests.support.tiny_models import noise_image, text
from tools.sweep.text import answers, prompt_marks

# How to build each, and what stands for an image in its prompt.
MODELS = {
    "Gemma3ForConditionalGeneration": (tiny_models.gemma3, "<start_of_image>"),
    "Gemma4ForConditionalGeneration": (tiny_models.gemma4, "<image_soft_token>"),
    "Gemma4UnifiedForConditionalGeneration": (tiny_models.gemma4_unified, "<image_soft_token>"),
    "PaliGemmaForConditionalGeneration": (tiny_models.paligemma, None),
}


class ImageModel:
    def __init__(self, case, folder):
        build, marker = MODELS[case.architecture]
        self.reference, self.processor = build(folder)
        self.prompt = f"{text(70)} {marker} {text(6)}" if marker else text(70)

    def options(self):
        return {"max_num_batched_tokens": 80, "limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0}}

    def ask(self, llm):
        with_image = {"prompt": self.prompt, "multi_modal_data": {"image": noise_image(0)}}
        return answers(llm, [with_image, text(90), text(1)])

    def gap(self, output):
        ids = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids]])
        inputs = {}
        if output.prompt == self.prompt:
            processed = self.processor(text=self.prompt, images=noise_image(0), return_tensors="pt")
            in_image = (ids == self.reference.config.image_token_id).long()
            inputs = {
                name: processed[name] for name in ("pixel_values", "image_position_ids") if name in processed
            }
            inputs |= {name: in_image for name in processed if name.endswith("token_type_ids")}
            if (config := self.reference.config).model_type == "gemma4_unified":
                # The masks that `generate` uses. Left to itself, `forward` builds Gemma 3's.
                embeds = self.reference.get_input_embeddings()(ids)
                masks = self.reference.create_masks_for_generate(config, embeds, None, None, None, in_image)
                inputs["attention_mask"] = masks
        return generation_error(output, self.reference, **inputs | prompt_marks(self.reference, output))

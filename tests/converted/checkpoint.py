"""Writes a family's random checkpoint with transformers, in the layout of its publisher."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from families import BLOCKS, VOCABULARY, Draft, Family
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]

# DeepSeek-V4's experts are published in FP4, with a power of two for each 32 weights. These all have the same.
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP4_POWER = -6
# The names that transformers does not turn back into DeepSeek's.
DEEPSEEK_NAMES = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
# GLM-5.3's model cannot be built without an encoder, which Strata does not run.
UNUSED_ENCODER = {
    "depth": 1,
    "hidden_size": 64,
    "num_heads": 2,
    "intermediate_size": 64,
    "projection_intermediate_size": 64,
}


def write(family: Family, folder: Path, templates: Path, text: Path) -> Any:
    """Returns the model, in f32, with the checkpoint's weights. The vocabulary is learned from `text`."""
    torch.manual_seed(0)
    write_tokenizer(family, folder, (templates / f"{family.template}.jinja").read_text(), text)
    model = build(family)
    model.save_pretrained(folder)

    # Transformers renames some keys and drops others, and the converter reads the publisher's.
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(family.config)
    (folder / "config.json").write_text(json.dumps(config))
    if family.encoder:
        processor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "scale_resolution": 112}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))

    tensors = load_file(folder / "model.safetensors")
    if family.name == "deepseek4":
        tensors = as_deepseek_publishes(tensors)
    if family.draft:
        tensors |= draft_block(family.draft, tensors)
    tensors = {name: it.bfloat16() if it.is_floating_point() else it.clone() for name, it in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return model.eval()


def build(family: Family) -> Any:
    model_class = getattr(transformers, family.model_class)
    config = copy.deepcopy(family.config)
    if family.model_class.endswith("ForConditionalGeneration"):
        config = {"text_config": config, "vision_config": dict(family.encoder or UNUSED_ENCODER), "image_token_id": 2}
        config |= copy.deepcopy(family.outer)
    model = model_class(model_class.config_class(**config))
    tied = model.config.tie_word_embeddings
    # The usual start has norms of 1, biases of 0 and faint branches, which would hide most faults.
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]])
        elif family.name == "deepseek4" and ".experts." in name:
            tensor.copy_(FP4[torch.randint(len(FP4), tensor.shape)] * 2.0**FP4_POWER)
        elif tensor.is_floating_point() and not (tied and name == "lm_head.weight"):
            randomize(name, tensor, tied)
            tensor *= next((gain for end, gain in family.gains.items() if name.endswith(end)), 1.0)
            tensor.copy_(tensor.bfloat16())
    return model


def randomize(name: str, tensor: torch.Tensor, tied: bool) -> None:
    if tensor.dim() == 0:
        tensor.fill_(-1.5 if name.endswith("_min") else 2.0)
    elif name.endswith(("std_bias", "std_scale")):
        tensor.normal_(mean=1.0, std=0.2)
    elif tensor.dim() == 1:
        tensor += 0.1 * torch.randn_like(tensor)
    elif name.endswith("embed_tokens.weight"):
        tensor.normal_(std=0.1 if tied else 1.0)
    else:
        inputs = tensor[0].numel() if "patch_embed" in name else tensor.shape[-1]
        # A router's near tie may go either way, so the experts' results are kept small.
        gain = 2.0 if name == "lm_head.weight" else 0.25 if "experts.down_proj" in name else 0.7
        tensor.normal_(std=gain * inputs**-0.5)


def as_deepseek_publishes(tensors: Tensors) -> Tensors:
    published = {}
    for name, tensor in tensors.items():
        for ours, theirs in DEEPSEEK_NAMES.items():
            name = name.replace(ours, theirs)
        if ".experts." in name:
            codes = (tensor.float()[..., None] / 2.0**FP4_POWER - FP4).abs().argmin(-1).to(torch.uint8)
            scales = torch.full((len(codes), codes.shape[1] // 32), 127 + FP4_POWER, dtype=torch.uint8)
            published[name.removesuffix("weight") + "scale"] = scales
            tensor = codes[:, 0::2] | codes[:, 1::2] << 4
        published[name] = tensor
    return published


def draft_block(draft: Draft, tensors: Tensors) -> Tensors:
    def like(start: str, prefix: str) -> Tensors:
        named = ((name.replace("language_model.", ""), tensor) for name, tensor in tensors.items())
        return {prefix + name.removeprefix(start): tensor.flip(0) for name, tensor in named if name.startswith(start)}

    last = like(f"model.layers.{BLOCKS - 1}.", draft.prefix) | like(f"layers.{BLOCKS - 1}.", draft.prefix)
    block = {name: tensor for name, tensor in last.items() if not any(part in name for part in draft.without)}
    for name, shape in draft.tensors.items():
        if isinstance(shape, str):
            block |= like(shape, name)
        else:
            block[name] = torch.ones(shape)
            randomize(name, block[name], tied=False)
    return block


def write_tokenizer(family: Family, folder: Path, template: str, text: Path) -> None:
    special = ["<s>", family.tokens[0], "<|image_pad|>", *family.tokens, *re.findall(r"<\|\w+\|>", template)]
    special = list(dict.fromkeys(special))
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY - 8, special_tokens=special, show_progress=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=not family.pre_tokenizer))
    if family.pre_tokenizer:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        trainer.initial_alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
        tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
        trainer.special_tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
        trainer.vocab_size = VOCABULARY
    tokenizer.train([str(text)], trainer)
    # The byte tokens are part of the vocabulary, and no special ones.
    learned = json.loads(tokenizer.to_str())
    learned["added_tokens"] = learned["added_tokens"][: len(special)]
    whole = transformers.TokenizersBackend(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(learned)),
        bos_token=special[0],
        eos_token=special[1],
        chat_template=template,
    )
    whole.save_pretrained(folder)

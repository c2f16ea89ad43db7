"""Both text encoders and tokenizers, small and untrained: a random encoder still tells captions apart.

It does not let a model understand a new caption, though. Where all `words` are known, each is one token with a vector
of its own, and the encoders mix nothing.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import AddedToken, trainers
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen2Tokenizer,
    Qwen2VLImageProcessor,
    Qwen2VLProcessor,
    Qwen2VLVideoProcessor,
)

from workflows.core.errors import RunError
from workflows.models.kandinsky5.outline import MINI_TEXT_WIDTH as TEXT_WIDTH

QWEN_MARKS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>"]
# With the default of 0.02, a random encoder gives nearly the same vector for every caption.
WEIGHT_SCALE = 0.2


def build_qwen(prefix: str, prefix_tokens: int, words: Sequence[str]) -> tuple[Any, Qwen2VLProcessor]:
    tokenizer = _tokenizer_for(prefix, prefix_tokens, words)
    mark = {name: tokenizer.convert_tokens_to_ids(name) for name in QWEN_MARKS}
    config = Qwen2_5_VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": TEXT_WIDTH,
            "intermediate_size": 2 * TEXT_WIDTH,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "initializer_range": WEIGHT_SCALE,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]},
            "bos_token_id": mark["<|endoftext|>"],
            "eos_token_id": mark["<|im_end|>"],
        },
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": TEXT_WIDTH,
            "fullatt_block_indexes": [0],
        },
        image_token_id=mark["<|image_pad|>"],
        video_token_id=mark["<|video_pad|>"],
        vision_start_token_id=mark["<|vision_start|>"],
        vision_end_token_id=mark["<|vision_start|>"],
    )
    processor = Qwen2VLProcessor(Qwen2VLImageProcessor(), tokenizer, Qwen2VLVideoProcessor())
    qwen = Qwen2_5_VLForConditionalGeneration(config).eval().requires_grad_(False)
    if words:
        qwen.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(list(words))] = _vectors(words)
        for layer in qwen.model.language_model.layers:
            _zero_weights(layer.self_attn.o_proj, layer.mlp.down_proj)
    return qwen, processor


def _vectors(words: Sequence[str]) -> torch.Tensor:
    return torch.nn.init.orthogonal_(torch.empty(len(words), TEXT_WIDTH), TEXT_WIDTH**0.5)


def _zero_weights(*layers: Any) -> None:
    for layer in layers:
        for parameter in layer.parameters():
            parameter.zero_()


def _whole(words: Sequence[str]) -> list[AddedToken]:
    return [AddedToken(word, single_word=True, lstrip=True) for word in words]


def _tokenizer_for(prefix: str, prefix_tokens: int, words: Sequence[str]) -> Qwen2Tokenizer:
    """The pipeline drops a fixed number of template tokens, so the template must come to exactly that many."""
    learner = Qwen2Tokenizer().backend_tokenizer
    trainer = trainers.BpeTrainer(initial_alphabet=ByteLevel.alphabet(), special_tokens=QWEN_MARKS, show_progress=False)
    learner.train_from_iterator([prefix.replace("<|im_start|>", "\n").replace("<|im_end|>", "")], trainer)
    model = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    # The last merges each join one pair, so dropping them one by one passes through every length.
    for kept in range(len(merges), 0, -1):
        tokenizer = Qwen2Tokenizer(model["vocab"], merges[:kept], extra_special_tokens=QWEN_MARKS[1:])
        tokenizer.add_tokens(_whole(words))
        if len(tokenizer(prefix).input_ids) == prefix_tokens:
            return tokenizer
    raise RunError(f"No small tokenizer makes this diffusers version's prompt template {prefix_tokens} tokens long.")


def build_clip(words: Sequence[str]) -> tuple[CLIPTextModel, CLIPTokenizer]:
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [], model_max_length=77)
    tokenizer.add_tokens(_whole(words))
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        initializer_factor=3.0,
    )
    clip = CLIPTextModel(config).eval().requires_grad_(False)
    if words:
        _pool_the_mean(clip, tokenizer.convert_tokens_to_ids(list(words)), _vectors(words))
    return clip, tokenizer


def _pool_the_mean(clip: Any, tokens: list[int], vectors: torch.Tensor) -> None:
    """With equal keys, the closing token attends to every word alike."""
    _zero_weights(clip.embeddings)
    for layer in clip.encoder.layers:
        _zero_weights(layer.self_attn, layer.mlp)
    clip.get_input_embeddings().weight[tokens] = vectors
    attention = clip.encoder.layers[0].self_attn
    for projection in (attention.v_proj, attention.out_proj):
        torch.nn.init.eye_(projection.weight)

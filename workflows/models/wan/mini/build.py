"""Assembles the mini pipeline. Its text encoder is untrained, and still tells captions apart."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import UniPCMultistepScheduler
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from workflows.core.experts import EXPERTS
from workflows.models.protocol import Architecture, MiniSize
from workflows.models.wan.mini.codec import fit_codec
from workflows.models.wan.mini.transformer import build_transformer
from workflows.models.wan.outline import MINI_TEXT_WIDTH as TEXT_WIDTH

PAD = "<pad>"
END = "</s>"


def build_mini(
    pipeline_class: Any, architecture: Architecture, size: MiniSize, footage: Tensor, words: Sequence[str]
) -> Any:
    """It takes the place of published weights, so it does not depend on the run's seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        tokenizer = _tokenizer(words)
        return pipeline_class(
            tokenizer=tokenizer,
            text_encoder=_encoder(tokenizer, words),
            **{name: build_transformer(architecture[name], size) for name in EXPERTS if name in architecture},
            vae=fit_codec(footage),
            scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0),
            **architecture.get("model_index", {}),
        )


def _tokenizer(words: Sequence[str]) -> Any:
    """One token for each of `words`, and for each byte of any other."""
    tokens = [PAD, END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, tokens.index(END))])
    tokenizer.add_tokens([AddedToken(word, single_word=True, lstrip=True) for word in words])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=PAD, eos_token=END)


def _encoder(tokenizer: Any, words: Sequence[str]) -> Any:
    """Where all words are known, each has a vector of its own and nothing is mixed, so new captions can be read."""
    sizes = {"d_model": TEXT_WIDTH, "d_kv": 16, "d_ff": 2 * TEXT_WIDTH, "num_layers": 1, "num_heads": 2}
    encoder = UMT5EncoderModel(UMT5Config(vocab_size=len(tokenizer), **sizes)).eval().requires_grad_(False)
    if words:
        vectors = torch.nn.init.orthogonal_(torch.empty(len(words) + 1, TEXT_WIDTH), TEXT_WIDTH**0.5)
        encoder.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids([*words, END])] = vectors
        attention, feed_forward = encoder.encoder.block[0].layer
        attention.SelfAttention.o.weight.zero_()
        feed_forward.DenseReluDense.wo.weight.zero_()
    return encoder

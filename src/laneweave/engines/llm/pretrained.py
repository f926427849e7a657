"""A Hugging Face causal language model, extended with coordinate tokens and LoRA adapters (section 3.3)."""

from pathlib import Path
from typing import Any, Self

import torch
from msgspec.structs import replace
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, Conv1D

from laneweave.engines.llm.language_model import DecodingState, LanguageModel, ModelOutput
from laneweave.engines.llm.settings import LlmSettings
from laneweave.engines.llm.vocabulary import NUMBER_CHARACTERS, PAD, Vocabulary
from laneweave.nn.checkpoints import translate_pretrained_errors
from laneweave.nn.devices import has_bfloat16
from laneweave.runtime.errors import InputError

LORA_TARGETS = ("q_proj", "v_proj", "gate_proj", "up_proj", "down_proj")
DIGIT_WEIGHT_DECAY = 0.7
"""In the initial embedding of a coordinate token, each character's weight relative to the previous one."""


class PretrainedModel(LanguageModel):
    """A frozen backbone. Its LoRA adapters are initialized to zero, so they have no effect until they are trained."""

    def __init__(self, backbone: Any, base: str, vocabulary: Vocabulary, rank: int) -> None:
        """Modify ``backbone``, which was loaded from ``base``, in place. ``rank`` is the rank of the adapters."""
        super().__init__()
        self.base = base
        self.vocabulary = vocabulary
        self.rank = rank
        base_size = len(backbone.get_input_embeddings().weight)
        if base_size != vocabulary.first_coordinate_token:
            raise InputError(
                f"the base model {base} has {base_size:,} tokens, but the adapters were trained on one with "
                f"{vocabulary.first_coordinate_token:,}"
            )
        # A model with fused attention projections, such as GPT-2, has no separate q and v modules.
        has_q_proj = any(name.endswith(".q_proj") for name, _ in backbone.named_modules())
        lora = LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules=list(LORA_TARGETS) if has_q_proj else "all-linear"
        )
        lora.fan_in_fan_out = any(isinstance(module, Conv1D) for module in backbone.modules())
        self.backbone: Any = inject_adapter_in_model(lora, backbone)
        for adapter in self.get_trainable_parameters(2).values():
            adapter.data = adapter.data.float()
        if vocabulary.coordinate_token_count:
            embedding = _ExtendedEmbedding(backbone.get_input_embeddings(), vocabulary)
            backbone.set_output_embeddings(_ExtendedHead(backbone.get_output_embeddings(), embedding, vocabulary))
            backbone.set_input_embeddings(embedding)

    @classmethod
    def from_base(cls, base: str, settings: LlmSettings, rank: int, device: torch.device) -> Self:
        """Build an untrained model from a model name or directory. The token limits shrink to its context length."""
        directory = Path(base).expanduser()
        if directory.is_dir():
            base = str(directory.resolve())
        backbone = load_backbone(base, device)
        tokenizer = _load_pretrained(AutoTokenizer, base)
        context_length = getattr(backbone.config, "max_position_embeddings", None)
        if context_length and settings.prompt_tokens + settings.answer_tokens > context_length:
            # Shrink the prompt first: it only loses its least informative frames, whereas a completion loses lines.
            available_tokens = max(context_length // 4, context_length - settings.prompt_tokens)
            answer_tokens = min(settings.answer_tokens, available_tokens)
            settings = replace(settings, prompt_tokens=context_length - answer_tokens, answer_tokens=answer_tokens)

        def encode_text(text: str) -> list[int]:
            if len(text) == 1 and text in NUMBER_CHARACTERS:  # `encode` would add a prefix space in some tokenizers.
                return [tokenizer.convert_tokens_to_ids(text)]
            return tokenizer.encode(text, add_special_tokens=False)

        vocabulary = Vocabulary.from_tokenizer(settings, encode_text, len(backbone.get_input_embeddings().weight))
        return cls(backbone, base, vocabulary, rank)

    def enable_activation_checkpointing(self) -> None:
        """Save memory by recomputing activations in the backward pass, if the backbone supports it."""
        if self.backbone.supports_gradient_checkpointing:
            self.backbone.activation_checkpointing_enable({"use_reentrant": False})

    def get_trainable_parameters(self, stage: int) -> dict[str, nn.Parameter]:
        """Return the coordinate token embeddings for ``stage`` 1, and the LoRA adapters for ``stage`` 2."""
        substring = ".coordinate_" if stage == 1 else ".lora_"
        return {name: parameter for name, parameter in self.named_parameters() if substring in name}

    def forward(self, prompt: Tensor, completion: Tensor) -> ModelOutput:
        """See ``LanguageModel.forward``."""
        tokens = torch.cat((prompt, completion[:, :-1]), 1)
        length = completion.shape[1]
        output = self.run_backbone(
            tokens, tokens != PAD, use_cache=False, output_hidden_states=True, logits_to_keep=length
        )
        logits = output.logits[:, -length:].float()
        losses = functional.cross_entropy(logits.flatten(0, 1), completion.clamp(min=0).flatten(), reduction="none")
        state_indices = torch.arange(prompt.shape[1], device=prompt.device).expand_as(prompt)
        return ModelOutput(-losses.view_as(completion), output.hidden_states[-1][:, : prompt.shape[1]], state_indices)

    def start_decoding(self, prompt: Tensor) -> DecodingState:
        """Prefill the key-value cache with ``prompt``."""
        return _PretrainedDecodingState(self, prompt)

    def run_backbone(self, tokens: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        """Run the backbone on (B, T) ``tokens``. The boolean ``attention_mask`` also covers the cached tokens."""
        position_ids = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        return self.backbone(
            tokens.clamp(min=0), attention_mask=attention_mask.long(), position_ids=position_ids, **options
        )


class _PretrainedDecodingState(DecodingState):
    """The ``DecodingState`` of a pretrained model."""

    def __init__(self, model: PretrainedModel, prompt: Tensor) -> None:
        self._model = model
        self._attention_mask = prompt != PAD
        self._output = model.run_backbone(prompt, self._attention_mask, use_cache=True, logits_to_keep=1)

    def predict_log_probabilities(self) -> Tensor:
        return self._output.logits[:, -1].float().log_softmax(-1)

    def append_tokens(self, active_rows: Tensor, tokens: Tensor) -> None:
        cache = self._output.cache
        if len(active_rows) < len(self._attention_mask):
            cache.reorder_cache(active_rows)  # Unlike `batch_select_indices`, this includes linear attention states.
        self._attention_mask = functional.pad(self._attention_mask[active_rows], (0, 1), value=True)
        self._output = self._model.run_backbone(tokens[:, None], self._attention_mask, cache=cache, use_cache=True)


def load_backbone(base: str, device: torch.device) -> Any:
    """Load a causal model from a name or directory, in the dtype for ``device``. It must have safetensors weights."""
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
    return _load_pretrained(AutoModelForCausalLM, base, use_safetensors=True, dtype=dtype)


def _load_pretrained(auto_class: Any, base: str, **options: Any) -> Any:
    with translate_pretrained_errors(f"the language model {base}"):
        return auto_class.from_pretrained(base, trust_remote_code=False, **options)


class _ExtendedEmbedding(nn.Module):
    """A pretrained embedding, plus a separate matrix for the coordinate tokens so that the former can stay frozen."""

    def __init__(self, pretrained: nn.Embedding, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.coordinate_rows = _initialize_coordinate_rows(pretrained.weight, vocabulary)

    @property
    def weight(self) -> Tensor:
        """The pretrained matrix, from which some backbones read their device and dtype."""
        return self.pretrained.weight

    def forward(self, tokens: Tensor) -> Tensor:
        """Embed pretrained tokens and coordinate tokens."""
        base_size = len(self.weight)
        base_embeddings = self.pretrained(tokens.clamp(max=base_size - 1))
        scale = getattr(self.pretrained, "embed_scale", 1.0)  # Models such as Gemma scale inside the embedding.
        coordinate_embeddings = functional.embedding((tokens - base_size).clamp(min=0), self.coordinate_rows) * scale
        is_base_token = tokens[..., None] < base_size
        return torch.where(is_base_token, base_embeddings, coordinate_embeddings.to(base_embeddings.dtype))


class _ExtendedHead(nn.Module):
    """A pretrained output layer plus rows for the coordinate tokens, tied to the embedding if the original was."""

    def __init__(self, pretrained: nn.Linear, embedding: _ExtendedEmbedding, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.pretrained = pretrained
        if pretrained.weight is embedding.weight:
            self.coordinate_rows = embedding.coordinate_rows
        else:
            self.coordinate_rows = _initialize_coordinate_rows(pretrained.weight, vocabulary)
        bias = pretrained.bias
        self.coordinate_bias = (
            None if bias is None else nn.Parameter(_average_digit_rows(bias[:, None], vocabulary)[:, 0])
        )

    @property
    def weight(self) -> Tensor:
        """The pretrained matrix, from which some backbones read their device and dtype."""
        return self.pretrained.weight

    def forward(self, states: Tensor) -> Tensor:
        """Return the logits of the pretrained tokens, followed by those of the coordinate tokens."""
        base_logits = self.pretrained(states)
        rows = self.coordinate_rows
        coordinate_logits = functional.linear(states.to(rows.dtype), rows, self.coordinate_bias)
        return torch.cat((base_logits, coordinate_logits.to(base_logits.dtype)), -1)


def _initialize_coordinate_rows(weight: Tensor, vocabulary: Vocabulary) -> nn.Parameter:
    """Return ``_average_digit_rows``, rescaled to the mean row norm of the pretrained ``weight`` (appendix A.1.2)."""
    mean_norm = torch.linalg.vector_norm(weight.detach(), dim=1, dtype=torch.float32).mean()
    return nn.Parameter(functional.normalize(_average_digit_rows(weight, vocabulary), dim=1) * mean_norm)


def _average_digit_rows(weight: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Return for each coordinate token a weighted mean of the rows of its sign and digits in ``weight``.

    The row of the k-th character is rolled by k columns. Otherwise 4 and 44, or 18 and 1818, would have the same mean,
    and a model with frozen embeddings could never distinguish them.
    """
    max_value = vocabulary.settings.max_quantized_value
    encodings = [vocabulary.encode_digits(value) for value in range(-max_value, max_value + 1)]
    row_sums = torch.zeros(len(encodings), weight.shape[1])
    weight_sums = torch.zeros(len(encodings), 1)
    for k in range(max(map(len, encodings))):
        indices = [index for index, encoding in enumerate(encodings) if k < len(encoding)]
        character_rows = weight.detach()[[encodings[index][k] for index in indices]].float().cpu()
        row_sums[indices] += DIGIT_WEIGHT_DECAY**k * character_rows.roll(k, 1)
        weight_sums[indices] += DIGIT_WEIGHT_DECAY**k
    return row_sums / weight_sums

"""Tiny models with random weights, and a stub model with scripted outputs."""

import numpy as np
import torch
import transformers
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from laneweave.engines.llm.language_model import DecodingState, LanguageModel
from laneweave.engines.llm.pooled.model import PooledModel, PooledModelConfig
from laneweave.engines.llm.small_model import SmallModel, SmallModelConfig
from laneweave.engines.llm.vocabulary import Vocabulary
from laneweave.training.llm.presets import PRESETS

SMALL_SETTINGS = PRESETS["small"].settings
PAPER_SETTINGS = PRESETS["paper"].settings
ALL_LAYOUT_SETTINGS = [
    replace(settings, digits=digits) for settings in (SMALL_SETTINGS, PAPER_SETTINGS) for digits in (False, True)
]
SHORT_CONTEXT_OVERRIDES = {
    "range_m": 60.0,
    "tile_m": 24.0,
    "margin_m": 4.0,
    "frames": 2,
    "prompt_tokens": 600,
    "answer_tokens": 80,
}
TINY_POOLED_CONFIG = PooledModelConfig(width=32, hidden=32, prompt_layers=1, completion_layers=1)
BACKBONE_CONFIG = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
QWEN_CONFIG = {
    **BACKBONE_CONFIG,
    **{"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 32},
    **{"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
}


def build_vocabulary(settings):
    """The paper layout gets byte-level tokens, so that special tokens share prefixes as in a pretrained vocabulary."""
    if settings.layout == "compact":
        return Vocabulary.from_settings(settings)
    return Vocabulary.from_tokenizer(settings, lambda text: list(text.encode()), 256)


def build_special_tokens(settings):
    return build_vocabulary(settings).special_tokens


def format_tokens(vocabulary, tokens):
    """Decode byte-level tokens as text, and coordinate tokens as ``<quantized value>``."""
    zero_token = vocabulary.first_coordinate_token + vocabulary.settings.max_quantized_value
    return "".join(
        chr(token) if token < vocabulary.first_coordinate_token else f"<{token - zero_token}>" for token in tokens
    )


def build_tiny_small_model(settings=SMALL_SETTINGS):
    settings = replace(settings, windows=False, frames=3)
    torch.manual_seed(0)
    config = SmallModelConfig(width=32, heads=2, hidden=32, layers=2, prompt_layers=1)
    model = SmallModel(Vocabulary.from_settings(settings), config)
    for layer in model.layers:
        torch.nn.init.normal_(layer.down.weight, std=0.1)
    return model.eval()


def build_tiny_pooled_model(settings=SMALL_SETTINGS):
    torch.manual_seed(0)
    model = PooledModel(Vocabulary.from_settings(settings), TINY_POOLED_CONFIG)
    for layer in model.layers:
        torch.nn.init.normal_(layer.down.weight, std=0.1)
    return model.eval()


def build_backbone(architecture):
    if architecture == "qwen":
        # The published checkpoint also has a vision tower, and nests the language model's configuration.
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        config = transformers.Qwen3_5Config(text_config=QWEN_CONFIG, vision_config=vision, tie_word_embeddings=True)
        config.text_config.tie_word_embeddings = True
        return transformers.Qwen3_5ForConditionalGeneration(config)
    config = {
        "untied": transformers.LlamaConfig(**BACKBONE_CONFIG, num_hidden_layers=2, tie_word_embeddings=False),
        "gpt2": transformers.GPT2Config(vocab_size=260, n_embd=32, n_layer=1, n_head=2, n_positions=512),
        "biased": transformers.PhiConfig(**BACKBONE_CONFIG, num_hidden_layers=1),
        "scaled": transformers.Gemma2Config(**BACKBONE_CONFIG, num_hidden_layers=1, num_key_value_heads=1, head_dim=16),
    }[architecture]
    return transformers.AutoModelForCausalLM.from_config(config)


def save_backbone(architecture, directory):
    torch.manual_seed(0)
    build_backbone(architecture).save_pretrained(directory)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: token for token, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    return directory


class StubModel(LanguageModel, DecodingState):
    """A model, and its own decoding state, whose logits are ``get_logits(tokens generated so far)``."""

    def __init__(self, vocabulary, get_logits):
        super().__init__()
        self.vocabulary = vocabulary
        self.get_logits = get_logits
        self.device_marker = torch.nn.Parameter(torch.zeros(1))

    def start_decoding(self, prompt):
        self.completions = [[] for _ in prompt]
        return self

    def predict_log_probabilities(self):
        return torch.tensor(np.array([self.get_logits(tokens) for tokens in self.completions])).log_softmax(-1)

    def append_tokens(self, active_rows, tokens):
        rows_and_tokens = zip(active_rows.tolist(), tokens.tolist(), strict=True)
        self.completions = [[*self.completions[row], token] for row, token in rows_and_tokens]


def build_one_hot_logits(vocabulary, token):
    return np.where(np.arange(len(vocabulary)) == token, 0.0, -30.0)


def build_replay_model(vocabulary, completion):
    """Return a model that predicts the tokens ``completion`` for every prompt, and then repeats the last one."""
    return StubModel(
        vocabulary, lambda tokens: build_one_hot_logits(vocabulary, completion[min(len(tokens), len(completion) - 1)])
    )

"""What the Hugging Face families share: decoding defaults, and config fields left unread."""

import re
from typing import Any

from dunnock.checkpoints import Checkpoint
from dunnock.errors import DunnockError, listed, shown
from dunnock.families.family import Description, Tokenizers
from dunnock.families.settings import Settings
from dunnock.options import checked_options
from dunnock.plan import Value

# Keys of generation_config.json, and the options that they become.
_OPTIONS = {
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    "eos_token_id": "stop_tokens",
    "suppress_tokens": "ban_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "epsilon_cutoff": "epsilon_cutoff",
    "eta_cutoff": "eta_cutoff",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram",
}
# Keys that would change the text, and the values at which they do not.
_OTHER_KEYS = {
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "top_h")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
}

# Config fields that concern training, bookkeeping or generation.
_HARMLESS = re.compile(
    r"_.*|.*(_token_id|_version|drop|dropout|dtype|_penalty|_tokens|_length|_implementation)"
    r"|(summary|return|transformers|unsloth|tf|forced|num_beam|pad|bos|eos)([_.s].*)?"
    r"|architectures|model_type|initializer_range|use_cache|pretraining_tp|is_llama_config|n_ctx"
    r"|n_special|predict_special_tokens|task_specific_params|id2label|label2id|num_labels"
    r"|problem_type|finetuning_task|gradient_checkpointing|tokenizer_class|torchscript|prefix"
    r"|reorder_and_upcast_attn|is_decoder|use_bfloat16|chunk_size_feed_forward|early_stopping"
    r"|do_sample|temperature|top_k|top_p|typical_p|(encoder_)?no_repeat_ngram_size"
    r"|num_return_sequences|max_window_layers"
    r"|output_(attentions|hidden_states|scores|logits|past)"
)
# Parts of the names that other architectures give to fields of their maths.
_MATHS = re.compile(
    r"rope|rotary|alibi|scal(e|ing|ar)|multiplier|cap|clip|window|norm|bias|expert|moe|quant"
    r"|_act|act_|activation|att(entio)?n|residual|parallel|prun|layer_types|position|encoder"
    r"|per_layer|auto_map|eps|head|emb|logit"
)
_NEUTRAL_AT_ONE = re.compile(r"factor|multiplier|scale|scaling|pct")


def is_of_type(checkpoint: Checkpoint, *model_types: str) -> bool:
    model_type = checkpoint.settings.get("model_type")
    return checkpoint.format == "huggingface" and model_type in model_types


def description(
    checkpoint: Checkpoint, settings: Settings, logits: Value, context: int
) -> Description:
    defaults, start = generation_defaults(checkpoint, settings, logits.size)
    _check_unread_fields(settings)
    model_type = checkpoint.settings["model_type"]
    is_gpt2 = model_type == "gpt2"  # which takes a tokenizer of any usual name
    files = ("tokenizer.json", "tokenizer.model", *(() if is_gpt2 else ("vocab.json",)))
    return Description(
        model_type,
        logits,
        context,
        Tokenizers(files, or_gpt2=is_gpt2),
        lambda _: defaults,
        start_token=start,
    )


def generation_defaults(
    checkpoint: Checkpoint, settings: Settings, rows: int
) -> tuple[dict[str, Any], int | None]:
    """The options that the files set, and the start token."""
    token_ids = {
        key: settings.get(key)
        if settings.is_overridden(key)
        else checkpoint.generation.get(key, checkpoint.settings.get(key))
        for key in ("bos_token_id", "eos_token_id")
    }
    defaults = _defaults(checkpoint, checkpoint.generation | token_ids, settings)
    # Tiny models are often saved with the ids of their large relatives.
    for name in defaults.keys() & {"stop_tokens", "ban_tokens"}:
        defaults[name] = tuple(n for n in defaults[name] if isinstance(n, int) and n < rows)
    start = token_ids["bos_token_id"]
    return defaults, start if isinstance(start, int) and 0 <= start < rows else None


def _defaults(checkpoint: Checkpoint, keys: dict[str, Any], settings: Settings) -> dict[str, Any]:
    options = {option: keys.get(key) for key, option in _OPTIONS.items()}
    if keys.get("do_sample") is False:
        options["temperature"] = 0
    # transformers reads a negative id as none.
    if options["stop_tokens"] == -1:
        options["stop_tokens"] = ()
    unapplied = [key for key, off in _OTHER_KEYS.items() if keys.get(key) not in (None, [], off)]
    if unapplied:
        settings.assume(
            f"These keys of generation_config.json are not applied: {listed(unapplied)}."
        )
    try:
        return checked_options(options)
    except DunnockError as error:
        path = checkpoint.path.with_name("generation_config.json")
        raise DunnockError(f"{error} Correct it in {path}, or in config.json.") from None


def _check_unread_fields(settings: Settings) -> None:
    """A field that Dunnock does not read must not be one that changes the maths."""
    settings.require(settings.flag("is_causal", True), "it is not causal, so it cannot generate")
    ignored = []
    for name, value in settings.unread().items():
        switched_off = not value or (
            value == 1 and value is not True and _NEUTRAL_AT_ONE.search(name)
        )
        if switched_off:
            settings.switch_off(name)
        elif _HARMLESS.fullmatch(name) or settings.is_overridden(name):
            continue
        elif name == "quantization_config":
            raise settings.unfit(
                "its weights are quantised (quantization_config). Use the original model; "
                "--bits 8 narrows it at load"
            )
        elif _MATHS.search(name):
            raise settings.unfit(
                f"its config sets {name} to {shown(value)}, which may change the maths and which "
                f"Dunnock does not apply. If it changes nothing, pass --set {name}=null"
            )
        else:
            ignored.append(name)
    if ignored:
        settings.assume(f"These fields of config.json change nothing: {listed(ignored)}.")

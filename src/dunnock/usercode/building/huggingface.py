"""A module that transformers loads."""

import os
import sys
from pathlib import Path
from typing import Any

import torch

from dunnock.checkpoints import hub, open_checkpoint
from dunnock.errors import DunnockError, shown, suggestion
from dunnock.extras import require_extra
from dunnock.usercode.building.built import Built
from dunnock.usercode.building.weights import in_float32
from dunnock.usercode.guard import user_code


def make_plain(module: Any) -> None:
    """Has a transformers model keep no cache, and run its experts as ordinary PyTorch.

    Its own setters will not do: they search the source of its class, and may then refuse.
    """
    transformers = sys.modules.get("transformers.modeling_utils")
    for part in module.modules() if transformers else ():
        if isinstance(part, transformers.PreTrainedModel):  # type: ignore[union-attr]
            part.config.use_cache = False
            if hasattr(part.config, "_experts_implementation"):
                part.config._experts_implementation = "eager"
            # SDPA leaves out a cap on the scores, and the other kernels are for GPUs.
            is_capped = getattr(part.config, "attn_logit_softcapping", None)
            if is_capped or part.config._attn_implementation != "sdpa":
                part.config._attn_implementation = "eager"


def from_transformers(
    source: str | os.PathLike[str], settings: dict[str, object], trust_remote_code: bool
) -> Built:
    checkpoint = open_checkpoint(source, with_tokenizer=False)
    folder, recorded = checkpoint.path.parent, checkpoint.settings
    if "model_type" not in recorded and "auto_map" not in recorded:
        raise DunnockError(
            f"{checkpoint.path} is of no architecture that Dunnock knows. Name the file that "
            "defines it, with --code model.py."
        )
    kind = shown(recorded.get("model_type"))
    require_extra(f"A model of type {kind}", "torch", "transformers")
    import transformers

    brings_code = "AutoModelForCausalLM" in (recorded.get("auto_map") or {})
    is_known = recorded.get("model_type") in transformers.CONFIG_MAPPING
    if not is_known and not (brings_code and trust_remote_code):
        raise DunnockError(
            f"{source} is of type {kind}, and brings its own code. If you trust that code, pass "
            "--trust-remote-code to run it."
            if brings_code
            else f"{source} is of type {kind}, which transformers {transformers.__version__} does "
            "not know. Upgrade transformers, or name the model's code with --code model.py."
        )
    runs_code = brings_code and trust_remote_code
    # Dunnock fetches no code from the hub, so transformers is left to do that.
    place = str(
        source if runs_code and isinstance(source, str) and hub.is_hub_name(source) else folder
    )
    with user_code(f"Loading {source} with transformers"):
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=runs_code)
        for name, value in settings.items():
            if not hasattr(config, name):
                hint = suggestion(name, config.to_dict())
                raise DunnockError(f"This model has no setting {shown(name)}.{hint}")
            setattr(config, name, value)
        module, report = _loaded(transformers, place, config, runs_code)
    if lacking := sorted(report["missing_keys"]):
        raise DunnockError(
            f"{checkpoint.path} lacks {', '.join(lacking[:4])}, so it is not a whole "
            f"{type(module).__name__}. Name a causal language model, saved with its head."
        )
    spare = sorted(report["unexpected_keys"])
    notes = [f"The module has no place for {', '.join(spare[:4])}, so they were left out."]
    make_plain(module)
    sources = [folder / "config.json"]
    if not runs_code:
        sources.append(Path(sys.modules[type(module).__module__].__file__ or ""))
    elif place == str(folder):
        # The originals. What transformers imports is a copy that it may have only just made.
        sources += folder.glob("*.py")
    return Built(
        in_float32(module),
        recorded=config.get_text_config().to_dict(),
        assumptions=tuple(notes if spare else ()),
        sources=tuple(dict.fromkeys(sources)),
        file=checkpoint.path,
    )


def _loaded(transformers: Any, place: str, config: Any, runs_code: bool) -> Any:
    """Quietly, since what matters in its report is said afterwards."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(
            place,
            config=config,
            dtype=torch.float32,
            trust_remote_code=runs_code,
            output_loading_info=True,
        )
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()

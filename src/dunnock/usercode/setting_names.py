"""What a setting's name says about it. Every project has its own spelling."""

import enum
import functools
import re


class Role(enum.Enum):
    """Each value matches the names of one setting, once `plain` has tidied them.

    That drops a last `s`, even from `bias`, `eps` and `pos`.
    """

    VOCABULARY = r"(src|tgt|target|input)?(vocab(ulary)?(size|sz|len|dim)?|token|char|word|v)"
    CONTEXT = (
        r"(max(imum)?|model)?(block(size|len|length)|(ctx|context|cxt)(size|len|length|window)?"
        r"|seq(uence)?(len|length|size)?)|max(len|length|po|position|positionembedding|t)|position"
    )
    HEADS = r"(attention|attn|att|query|q)?head(count|num|number)?|nh"
    KV_HEADS = r"(kv|keyvalue)(head|group)|querygroup|headkv"
    HEAD_SIZE = r"head(dim|size)|(d|dim)(head|k)"
    LAYERS = r"(hidden|decoder|dec|transformer)?(layer|block)(count|num)?|depth"
    WIDTH = (
        r"(embd?|embed|embedding|model|hidden)(dim|size|dimension|width)|embd?|embed"
        r"|(d|dim)(model|embd?|embed|embedding)?|width"
    )
    INNER = (
        r"(d|dim)(ff|ffn|mlp|feedforward)|inner"
        r"|(ff|ffn|mlp|feedforward|intermediate)(hidden)?(dim|size)"
    )
    EXPERTS = r"(local|routed)?expert|exp"
    CHOSEN_EXPERTS = r"(moe)?topk(expert)?|expertspertok(en)?|activ(at)?ed?expert"
    ROPE_BASE = r"(rope|rotary)(theta|base)|theta"
    EPSILON = r"((rms|layer)?norm|ln|rms)ep(silon)?|epsilon"  # a bare `eps` is often Adam's
    BIAS = r"(use)?bia"
    DROPOUT = r".*(dropout|pdrop|droprate|dropprob|droppath).*|(attn|emb|resid|path)?drop(p)?"
    DEVICE = r"device(type)?"


_COUNT_OF = re.compile(r"(number_?of|num|nb|no_of|n)_|num(?!ber)|n(?=head|layer|token|embd|vocab)")
_TRAINING = re.compile(
    r"(.*_)?(lr|learning_?rate|(weight_)?decay_(lr|steps|iters)|weight_decay|wd|betas?\d?|momentum"
    r"|warmup|epochs?|steps?|iters?|iterations?|batch|bs|grad|gradient|clip|accum\w*|seed|optim\w*"
    r"|scheduler|loss|losses|ppl|perplexity|bpb|accuracy|eval|val|valid|test|train|training|log"
    r"|logging|wandb|save|resume|checkpoint\w*|ckpt|dir|path|file|filename|folder|data|dataset"
    r"|workers|compile|amp|dtype|precision|backend|ddp|smoothing|init|initializer|patience|version"
    r"|time|timestamp|date|name|project|temperature|prompt|tokenizer|seen|verbose|debug|cuda|gpu"
    r"|architectures|model_type|pct_start|div_factor|instantiator|max_new_tokens)(_.*)?"
)
_LAYER_BIAS = re.compile(
    r"((use|add|with)_)?(([qkvo]_?)+_|(mlp|ffn?|fc|linear|proj|out|conv|norm|ln)_)?bias(es)?"
)
_SWITCH = re.compile(
    r"(use|is|has|with|tied?|enable|share|learn(ed|able))_.*|.*_(bias|enabled|tying|tied)|qk_norm"
)
_CONFIG = re.compile(
    r"(.*_)?(config|configuration|cfg|conf|args|opts?|options|params|hp|hps|hparams|kwargs"
    r"|hyper_?param(eter)?s|settings)(_.*)?"
)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|-", "_", name).lower()


@functools.cache
def plain(name: str) -> str:
    """`NUM_HEADS`, `nHeads` and `n_head` are all `head`."""
    words = _words(name).strip("_")
    counted = _COUNT_OF.match(words)
    return words[counted.end() if counted else 0 :].replace("_", "").removesuffix("s")


@functools.cache
def role_of(name: str) -> Role | None:
    return next((role for role in Role if re.fullmatch(role.value, plain(name))), None)


def same_setting(one: str, other: str) -> bool:
    role = role_of(one)
    return plain(one) == plain(other) or (role is not None and role is role_of(other))


def is_for_training(name: str) -> bool:
    """Whether, by its name, the setting has no bearing on what a trained model computes."""
    role = role_of(name)
    return role in (Role.DROPOUT, Role.DEVICE) if role else bool(_TRAINING.fullmatch(_words(name)))


def is_layer_bias(name: str) -> bool:
    """Whether it is a switch that can only act by adding tensors, unlike a bias on scores."""
    return bool(_LAYER_BIAS.fullmatch(_words(name)))


def is_switch(name: str) -> bool:
    return is_layer_bias(name) or bool(_SWITCH.fullmatch(_words(name)))


def is_config(name: str) -> bool:
    """Whether it names a whole set of settings."""
    return bool(_CONFIG.fullmatch(_words(name)))

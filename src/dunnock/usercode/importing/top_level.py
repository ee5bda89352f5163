"""Reading source without running it: what a definition depends on, and what a script would do."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dunnock.usercode.setting_names import is_config

TOKENIZERS = ("tokenizer", "TOKENIZER", "tok", "enc")
TO_IDS = ("stoi", "char_to_idx", "char2idx", "char_to_int", "char2int", "string_to_int", "ch2i")
TO_TEXT = ("itos", "idx_to_char", "idx2char", "int_to_char", "int2char", "int_to_string", "chars")
_TOKENIZER_NAMES = {*TOKENIZERS, *TO_IDS, *TO_TEXT, "encode", "decode"}

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ACTIONS = {
    "train": r"(.*\.)?(backward|zero_grad|fit|_?train(?!_test)\w*|main|run|launch|spawn|Fire)",
    "prompt": r"input|getpass(\..*)?|sys\.stdin\..*",
    "generate": r"(.*\.)?(generate(?!_square)\w*|sample_text|chat|show|mainloop)",
    "load weights": r"torch\.load|(.*\.)?(load_state_dict|load_checkpoint|load_file)",
    "download": r"(.*\.)?(load_dataset|\w*download\w*|urlretrieve|urlopen|login)|requests\..*",
    "write files": r"(.*\.)?(save\w*|dump|write\w*|to_csv|tofile|makedirs|mkdir|rmtree|unlink"
    r"|SummaryWriter|FileHandler)|os\.(remove|rename|replace)|shutil\..*|wandb\..*",
    "start programs": r"os\.(system|popen)|subprocess\..*|.*init_process_group|get_ipython",
}
# These would change the whole process, Dunnock's part included.
_GLOBAL_SWITCHES = re.compile(
    r"torch\.(set_\w+|backends\..*|cuda\.set_\w+|use_deterministic_algorithms|_dynamo\..*)"
    r"|.*(manual_seed\w*|\.seed|basicConfig|filterwarnings)|os\.chdir|signal\.signal"
)


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__ == '__main__'" in ast.unparse(statement.test)


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run when this one does, which leaves out the bodies of definitions."""
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _executed(child)


def _calls(statement: ast.stmt) -> Iterator[ast.Call]:
    return (node for node in _executed(statement) if isinstance(node, ast.Call))


def bound_by(statement: ast.stmt) -> set[str]:
    """The names that it binds, or whose objects it may change."""
    names = set()
    for node in _executed(statement):
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(_root(node))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            names.add(_root(node.value.func) if isinstance(node.value.func, ast.Attribute) else "")
    return names - {""}


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def globals_read(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    names = set().union(*map(globals_read, ast.iter_child_nodes(node)))
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        body = node.body if isinstance(node.body, list) else []
        stored = (each for statement in body for each in _executed(statement))
        names -= {n.id for n in stored if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        names -= {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        names |= globals_read(node.args)  # defaults are read outside
    return names


class TopLevel:
    """The statements of one file or of several taken as one."""

    def __init__(self, statements: Iterable[ast.stmt]) -> None:
        self.statements = [each for each in statements if not is_main_guard(each)]
        self._binders: dict[str, list[ast.stmt]] = defaultdict(list)
        for statement in self.statements:
            for name in bound_by(statement):
                self._binders[name].append(statement)

    def behind(self, names: Iterable[str], *, attributes: bool = False) -> list[ast.stmt]:
        """The statements that these names depend on. `attributes` follows `config.X` to `X`."""
        pending, seen = list(names), set()
        found: dict[ast.stmt, None] = {}
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            for statement in self._binders.get(name, ()):
                if statement in found or self.action_of(statement):
                    continue
                found[statement] = None
                pending += globals_read(statement)
                if attributes:
                    pending += _of_modules(statement)
        return list(found)

    def action_of(self, statement: ast.stmt, within: frozenset[str] = frozenset()) -> str | None:
        """What it would do besides defining something, such as "train"."""
        for call in _calls(statement):
            called = ast.unparse(call.func)
            if called == "open" and re.search(r"'[wax][bt+]*'", ast.unparse(call)):
                return "write files"
            for action, pattern in _ACTIONS.items():
                if re.fullmatch(pattern, called):
                    return action
            for function in () if called in within else self._binders.get(called, ()):
                for inner in function.body if isinstance(function, ast.FunctionDef) else ():
                    if action_within := self.action_of(inner, within | {called}):
                        return action_within
        return None

    def to_run(self, entry: str | None) -> tuple[list[ast.stmt], tuple[str, int] | None]:
        """The statements to import, and the first thing that is left undone, with its line."""
        actions = [(act, each.lineno) for each in self.statements if (act := self.action_of(each))]
        modules = {
            each.name
            for each in self.statements
            if isinstance(each, ast.ClassDef) and _is_network(each)
        }
        roots = [name for name in self._binders if is_config(name) or name in _TOKENIZER_NAMES]
        needed = set(self.behind([*modules, *roots, "sys", entry or ""]))

        def runs(statement: ast.stmt) -> bool:
            called = [ast.unparse(call.func) for call in _calls(statement)]
            if self.action_of(statement) or _is_switch(statement):
                return False
            if statement in needed:
                return True
            if isinstance(statement, ast.While):
                return False
            # In a script, what else calls anything is preparation for its work, which may be long.
            is_definition = isinstance(statement, ast.Try) or not called
            return is_definition if actions else not modules.intersection(called)

        worst = min(actions, key=lambda each: list(_ACTIONS).index(each[0]), default=None)
        return list(filter(runs, self.statements)), worst


def _of_modules(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute) and _root(node) not in ("self", "torch", "nn", "F"):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield node.name


def _is_network(statement: ast.ClassDef) -> bool:
    return any(getattr(each, "name", "") == "forward" for each in statement.body) or any(
        re.search("Module|Model", ast.unparse(base)) for base in statement.bases
    )


def _is_switch(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(target)) | ast.Assign([target]):
            return bool(_GLOBAL_SWITCHES.fullmatch(ast.unparse(target)))
    return False


def words_in(statements: Iterable[ast.AST]) -> set[str]:
    """Every name that the code could read a setting by."""
    words = set()
    for statement in statements:
        # The keys of a dict of settings are written there, not read.
        written: set[int] = set()
        for node in ast.walk(statement):
            if isinstance(node, ast.Dict):
                written.update(map(id, node.keys))
            if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load) or id(node) in written:
                continue
            match node:
                case ast.Attribute(attr=word) | ast.Constant(str(word)) | ast.alias(word):
                    words.add(word)
        words |= globals_read(statement)
    return words

"""Which parameters are matrices to compress, and which rule each gets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod

from torch import nn

from lowrank_core.errors import LowRankError
from lowrank_core.settings import Settings, check_eigen

THIN = 32
"""A matrix with a side shorter than this stays dense: a core would keep little of it and save next to nothing."""

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_HEADS = {"lm_head", "embed_out", "output", "head"}
_CLASSIFIERS = {*_HEADS, "score", "classifier", "qa_outputs", "v_head", "value_head"}
_TABLES = ("embed", "_emb", "pos_", "position", "_token")


@dataclass(frozen=True)
class Parameter:
    """What planning needs to know of a parameter."""

    name: str
    shape: tuple[int, ...]
    embedding: bool = False
    """An embedding or an output head."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied weight."""
    is_hidden: bool = True
    """False for what is no linear map between hidden features: a classifier, a table, or a stack of vectors."""
    rule: str | None = None
    use_muon: bool | None = None
    """These two are as the parameter's group says, if it does."""
    is_input: bool = False
    """Whether it is the tokens' embedding of a model whose head has weights of its own."""

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """A stack of experts (experts, m, n) is one tall matrix; a convolution is (outputs, everything else)."""
        if self._is_stack:
            return self.shape[0] * self.shape[1], self.shape[2]
        return prod(self.shape[:1]), prod(self.shape[1:])

    @property
    def muon_shape(self) -> tuple[int, int]:
        """Each expert is orthogonalised by itself."""
        return (self.shape[1], self.shape[2]) if self._is_stack else self.matrix_shape

    @property
    def _is_stack(self) -> bool:
        return len(self.shape) == 3 and self.shape[2] >= THIN


def clean_name(name: str) -> str:
    """The name without what FSDP, activation checkpointing and torch.compile put in it."""
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPERS)


class Describer:
    """Works out a parameter's role from the modules that own it."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {clean_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
        self._vocabularies = {m.num_embeddings for m in self._modules.values() if isinstance(m, nn.Embedding)}
        linears = [path for path, module in self._modules.items() if isinstance(module, nn.Linear)]
        self._head_widths = {self._modules[path].out_features for path in linears if not _is_in_a_block(path)}
        has_body = bool(self._vocabularies) or any(map(_is_in_a_block, linears))
        self._last_linear = linears[-1] if linears and has_body else None

    @property
    def ends(self) -> list[list[int]]:
        """Return the sizes by which an embedding and a head are known. In a pipeline, no stage has both."""
        return [sorted(self._vocabularies), sorted(self._head_widths)]

    def add_other_stages(self, their_ends: Sequence[list[list[int]]]) -> None:
        for vocabularies, head_widths in their_ends:
            self._vocabularies.update(vocabularies)
            self._head_widths.update(head_widths)

    def __call__(self, names: Sequence[str], shape: Sequence[int]) -> Parameter:
        name, *aliases = map(clean_name, names)
        embedding = any(self._is_embedding(owner.rpartition(".")[0], shape) for owner in (name, *aliases))
        is_hidden = all(self._is_hidden(each, shape) for each in (name, *aliases))
        is_table = isinstance(self._modules.get(name.rpartition(".")[0]), nn.Embedding)
        is_input = is_table and not aliases and shape[0] in self._head_widths
        embedding = embedding and len(shape) == 2
        return Parameter(name, tuple(shape), embedding, tuple(aliases), is_hidden, is_input=is_input)

    def _is_hidden(self, name: str, shape: Sequence[int]) -> bool:
        path, _, attribute = name.rpartition(".")
        module = self._modules.get(path)
        is_depthwise = getattr(module, "groups", 1) != 1 and len(shape) > 2 and shape[1] == 1
        if is_depthwise or "bias" in attribute or "Norm" in type(module).__name__:
            return False
        if _is_in_a_block(path):
            return True
        is_head = path == self._last_linear or path.rpartition(".")[2] in _CLASSIFIERS
        return not is_head and not any(word in name for word in _TABLES)

    def _is_embedding(self, path: str, shape: Sequence[int]) -> bool:
        if isinstance(self._modules.get(path), nn.Embedding | nn.EmbeddingBag):
            return True
        # A head has a row for each token. So may a hidden layer, by chance, but that sits in a numbered block.
        outside_blocks = path.rpartition(".")[2] in _HEADS or not _is_in_a_block(path)
        return outside_blocks and len(shape) == 2 and shape[0] in self._vocabularies


def _is_in_a_block(path: str) -> bool:
    return any(part.isdigit() for part in path.split("."))


def distinct_parameters(model: nn.Module) -> Iterator[tuple[list[str], nn.Parameter]]:
    """Each parameter once, with all its names."""
    found: dict[nn.Parameter, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        found.setdefault(param, []).append(name)
    return ((names, param) for param, names in found.items())


def matching(parameters: Sequence[Parameter], patterns: Sequence[str], setting: str) -> set[str]:
    """A pattern is a glob over the whole name, or over any run of its dotted parts."""
    matched = set()
    for pattern in patterns:
        hits = {
            p.name for p in parameters if any(fnmatchcase(f".{n}.", f"*.{pattern}.*") for n in (p.name, *p.aliases))
        }
        if not hits:
            examples = ", ".join([p.name for p in parameters if len(p.shape) > 1][:3])
            raise LowRankError(
                f"The pattern {pattern!r} in {setting!r} matches no trainable parameter. Patterns are globs "
                f"(* and ?), not regular expressions, over names such as {examples}."
            )
        matched |= hits
    return matched


def select_matrices(parameters: Sequence[Parameter], settings: Settings) -> dict[Parameter, bool]:
    """Those that may be compressed, each with whether 'compress' says that it must be."""
    dense, forced = matching(parameters, settings.dense, "dense"), matching(parameters, settings.compress, "compress")
    if dense & forced:
        raise LowRankError(f"{min(dense & forced)} matches both 'dense' and 'compress'. Narrow one of the patterns.")
    candidates = [p for p in parameters if len(p.shape) > 1 and p.numel and p.name not in dense]
    if forced and not forced & {p.name for p in candidates}:
        raise LowRankError(f"'compress' matches only vectors, such as {min(forced)}. Only matrices can be compressed.")
    chosen = [p for p in candidates if p.name in forced or (min(p.matrix_shape) >= THIN and "lora_" not in p.name)]
    return {p: p.name in forced for p in chosen}


def select_rules(parameters: Sequence[Parameter], settings: Settings) -> dict[str, str]:
    """Muon is for hidden matrices, unless their groups say otherwise. What it leaves gets Adam."""

    def rule_of(p: Parameter) -> str:
        rule = p.rule or settings.rule
        if rule == "eigen":
            check_eigen(settings)
        if rule != "muon":
            return rule
        is_wanted = p.is_hidden and not p.embedding if p.use_muon is None else p.use_muon
        return rule if is_wanted and len(p.shape) > 1 and min(p.matrix_shape) > 1 else "adam"

    return {p.name: rule_of(p) for p in parameters}

"""Decides which names a licence and the policy must allow for a model, whatever it is called."""

from veizik.model.catalogue import Catalogue
from veizik.model.lookup import other_names
from veizik.model.model import ADAPTER, CHECKPOINT, Model, with_role
from veizik.model.store import WeightsStore
from veizik_base.hints import Hint
from veizik_licensing.lease import PrivateName

_SHARD = ".safetensors"


def licensed_as(model: Model, catalogue: Catalogue) -> tuple[str, ...]:
    """Return the names that the licence must cover.

    An import that only borrows a catalogue model's name is not covered as that model. An import
    with another catalogue model's very bytes needs that model's licence too. Bytes that are both
    a private and a public model's count as the public model's. An adapter needs the licence of
    a private base.
    """
    name = model.name if model.borrows_name else model.key
    names = [PrivateName(name) if model.private else name]
    names += [PrivateName(model.base.key)] if model.base and model.base.private else []
    for variant in (it for it in model.variants if model.imported and it.role != "projector"):
        digests = {file.sha256 for file in variant.files}
        found = [listed for listed in catalogue.models if _has_weights_of(digests, listed)]
        # A damaged model's variants are only guessed, so it may add a name but never replace one.
        sound = sorted(
            (it for it in found if it.key not in catalogue.damaged), key=lambda it: it.private
        )
        owners = [] if any(it.key == name for it in sound) else sound[:1]
        if all(it.private for it in sound):
            owners += [it for it in found if it.key in catalogue.damaged]
        names += [PrivateName(it.key) if it.private else it.key for it in owners]
    return tuple(dict.fromkeys(names))


def require_allowed(model: Model, catalogue: Catalogue, store: WeightsStore) -> None:
    """Raise NotAllowedError if the policy forbids this model, or its imported weights."""
    policy = store.site.policy
    if model.imported:
        forget = store.command("remove", model.key)
        policy.require_imports(Hint(f"{model.key} is not one of those. ", forget, " forgets it."))
    if policy.models is None:
        return
    own, *owners = licensed_as(model, catalogue)
    names = {listed.key: listed.names for listed in catalogue.models}
    # Borrowing a catalogue model's name gives an import none of that model's permission.
    others = (*model.aliases, *other_names(model)) if model.imported else ()
    free = (name for name in others if not catalogue.named(name))
    policy.require_model(own, [*names.get(own, ()), *free])
    for owner in owners:
        policy.require_model(owner, names.get(owner, ()))


def _has_weights_of(digests: set[str], listed: Model) -> bool:
    """Return whether `digests` has all of one variant: its GGUF parts, or its safetensors files.

    Of a model with an adapter, only the adapter is its own.
    """
    wholes = (
        {it.sha256 for it in each.files if each.type != CHECKPOINT or it.name.endswith(_SHARD)}
        for each in with_role(ADAPTER if listed.adapter else "model", listed.variants)
    )
    return any(whole and whole <= digests for whole in wholes)

"""Applies the administrator's policy to a model, under whichever name and weights it has."""

from __future__ import annotations

from typing import TYPE_CHECKING

from veizik.model.catalogue import names_of

if TYPE_CHECKING:
    from veizik.library.library import Entry
    from veizik.site.policy import Policy
    from veizik_manifests.catalogue import Catalogue


def require_allowed(policy: Policy, catalogue: Catalogue, entry: Entry) -> None:
    """Raise NotAllowedError if the policy forbids this model, or its imported weights.

    As with a licence, an import that has a catalogue model's bytes also counts as that model.
    """
    key = entry.model.key
    if entry.imported:
        policy.require_imports(f"{key} is not one of those. To forget it: veizik remove {key}")
    own, *owners = entry.licensed_as(catalogue)
    listed = {model.key: names_of(model) for model in catalogue.models}
    origins = (entry.origin, entry.origin.partition(":")[0]) if entry.revision else ()
    policy.require_model(own, [*listed.get(own, ()), *origins])
    for owner in owners:
        policy.require_model(owner, listed[owner])

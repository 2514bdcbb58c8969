"""Octile inside vLLM. vLLM imports these modules when a user chooses Octile, and they have no public names."""

from octile.compat.vllm.releases import check_release

__all__: list[str] = []

check_release()  # before any module here imports what another release may have moved

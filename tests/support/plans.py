"""Comparing a call that runs from a plan with the same call when it is checked and planned afresh."""

import octile
from support.common_calls import tensors_in
from support.tracing import describe


def in_common_terms(call, result, launches):
    """With each address as an offset into a tensor that the test can see, or else as a temporary's number."""
    storages = [tensor.untyped_storage() for tensor in tensors_in((call, result))]
    temporaries = {}

    def name(address):
        for number, storage in enumerate(storages):
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return number, address - storage.data_ptr()
        return temporaries.setdefault(address, len(temporaries)) if address else None

    return [launch._replace(addresses=tuple(map(name, launch.addresses))) for launch in launches]


def assert_as_without_a_plan(fake, call):
    """The driver gets the same bytes. Its counts are then those of the call that could use a plan."""
    with octile.trace():
        expected, expected_launches = fake.watch(call)
    result, launches = fake.watch(call)
    assert type(result) is type(expected)
    assert describe(tensors_in(result)) == describe(tensors_in(expected))
    assert launches
    assert in_common_terms(call, result, launches) == in_common_terms(call, expected, expected_launches)
    return result

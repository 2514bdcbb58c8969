"""Makes `gemm` take its number of work tiles from a tensor, as no public call does yet."""


def count_tiles_on_device(monkeypatch, count):
    from octile.kernels.gemm import dispatch, scheduler

    usual = dispatch.launches

    def launches(*arguments):
        (launch,) = usual(*arguments)
        *others, params = launch.arguments
        return [launch._replace(arguments=(*others, scheduler.with_device_count(params, count)))]

    monkeypatch.setattr(dispatch, "launches", launches)

"""`make stress` names the files here. Only the test of their machinery has a name that pytest finds by itself."""


def pytest_terminal_summary(terminalreporter):
    reports = (report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ()))
    counts = [value for report in reports for name, value in getattr(report, "user_properties", ()) if name == "cases"]
    if counts:
        cases, wrong = map(sum, zip(*counts, strict=True))
        terminalreporter.write_line(f"{cases:,} random cases of {len(counts)} variants ran, and {wrong:,} were wrong")

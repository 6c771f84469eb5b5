from examples.docstrings import read_docstrings


def test_docstrings_are_distinct_ordered_and_read_without_running_the_code(tmp_path):
    files = {
        "b.py": '"""Shared."""\nif True:\n  class C:\n    "Class."\n    async def f(self):\n      "Method."',
        "a.py": '"""First."""\nraise SystemExit\ndef f():\n    "Shared."\ndef undocumented(): ...',
        "package/c.py": '"""Nested."""',
        "package/tests/d.py": '"""A test."""',
        "site-packages/e.py": '"""Installed."""',
    }
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)

    assert read_docstrings(str(tmp_path)) == ("First.", "Shared.", "Class.", "Method.", "Nested.")

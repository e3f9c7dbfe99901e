import json

from scripts import standings


def test_the_table_of_a_race_on_paper(tmp_path):
    def record(name, file, *points):
        keys, path = ("steps", "seconds", "megabytes", "score"), tmp_path / "pendulum" / name / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([dict(zip(keys, point, strict=True)) for point in points]))

    record("ours", "timed-0.json", (200, 1, 10, -900), (400, 2, 20, -190), (2000, 9, 30, -150))
    record("ours", "untimed-0.json", (2000, 9, 30, -999))  # The timed run replaces it.
    record("ours", "untimed-1.json", (600, 70, 80, -200), (2000, 90, 99, -250))
    record("ours", "untimed-2.json", (2000, 90, 99, -300))  # It never arrives, and still counts.
    record("ours-cold", "timed-0.json", (400, 5, 50, -190))
    page = tmp_path / "page.md"
    page.write_text(f"before\n{standings.MARK}stale\n{standings.MARK}after\n")
    cells = standings.write(tmp_path, page).splitlines()[-1].strip("| ").split(" | ")
    assert cells[2:] == [
        *("3 (1 timed)", "600 (400 to inf)", "2.0 (2.0 to 2.0)", "5.0 (5.0 to 5.0)", "20", "50"),
        *("-250 (-300 to -150)", "1 of 3"),
    ]
    assert page.read_text().startswith("before\n")
    assert "stale" not in page.read_text()

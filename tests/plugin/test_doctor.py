"""The installation checks of `doctor`."""

from openood_replicas.cli import doctor, main
from openood_replicas.plugin import importer


def test_doctor_reports_conflicting_builds(monkeypatch, capsys):
    distributions = {"cv2": ["opencv-python", "opencv-python-headless"], "faiss": ["faiss-cpu"] * 2}
    monkeypatch.setattr(doctor, "packages_distributions", lambda: distributions)
    monkeypatch.setattr(importer, "find_openood_root", lambda: None)
    assert not main(["doctor"])
    output = capsys.readouterr().out
    assert "pip uninstall opencv-python opencv-python-headless" in output
    assert output.count("Conflict") == 1

from tests.release.fuzz import fuzz


def test_a_mutated_header_gives_a_model_or_an_error(tmp_path):
    outcomes, _ = fuzz(tmp_path, range(390))
    assert outcomes["model"] > 20
    assert outcomes["ModelError"] > 100

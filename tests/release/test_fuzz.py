from tests.release.fuzz import fuzz


def test_a_mutated_header_gives_a_model_or_an_error(tmp_path, cache_home):
    outcomes, _ = fuzz(tmp_path, range(195))
    assert outcomes["model"] > 10
    assert outcomes["ModelError"] > 100

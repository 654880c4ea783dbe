from scripts import make_codebooks


def test_the_header_is_what_the_script_writes():
    assert make_codebooks.HEADER.read_text() == make_codebooks.render()

from hypothesis import given
from hypothesis import strategies as st

from veizik.prompt.stops import StopFinder

_TEXT = st.text("ab", max_size=5)


@given(st.lists(_TEXT, max_size=6), st.lists(_TEXT, max_size=3))
def test_stops_find_the_same_place_however_the_text_is_cut(pieces, strings):
    text, stops, said = "".join(pieces), StopFinder(strings), ""
    for piece in pieces:
        said += stops.feed(piece)
        if stops.found:
            break
    said += stops.flush()
    ends = (
        text[: end - len(stop)]
        for end in range(len(text) + 1)
        for stop in sorted(filter(None, strings), key=len, reverse=True)
        if text[:end].endswith(stop)
    )
    assert said == next(ends, text)

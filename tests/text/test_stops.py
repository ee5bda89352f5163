from hypothesis import given, settings
from hypothesis import strategies as st

from dunnock.text import StopStrings


def brute_force(text, stops):
    """The text before the stop that ends first, and of those the longest."""
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


@settings(max_examples=500)
@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_the_result_does_not_depend_on_where_tokens_break(pieces, stops):
    matcher, shown = StopStrings(stops), ""
    for piece in pieces:
        shown += matcher.push(piece)
        if matcher.stopped:
            break
    assert (shown + matcher.finish(), matcher.stopped) == brute_force("".join(pieces), stops)

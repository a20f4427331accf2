import pytest

from headrace.report_server.redaction import namespaces_in, redacted


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (
            "Preempted by job theirs/a.b-c, of priority 5.",
            "Preempted by job (hidden), of priority 5.",
        ),
        ("Still leaving: ours/a, theirs/b/pod.", "Still leaving: ours/a, (hidden)."),
        ("(theirs/a#4c1e)", "((hidden))"),
        ("ours-too/a and 0/3", "(hidden) and (hidden)"),
        ("0/3 nodes fit: 3 with insufficient nvidia.com/gpu", None),
        ("3 with insufficient rdma/hca, with host port 80/TCP in use", None),
    ],
)
def test_only_names_of_other_namespaces_are_hidden(text, shown):
    assert redacted({"pods": [text], text: 1}, {"ours"}, {"rdma/hca"}) == {
        "pods": [shown or text],
        shown or text: 1,
    }


def test_the_namespaces_to_ask_about_are_found_at_any_depth():
    assert namespaces_in({"a": [{"b": "for x/y, after z/w"}], "c": 3}) == {"x", "z"}

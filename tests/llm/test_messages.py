import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import ConfigError
from rlmenv.llm.messages import alternate

conversations = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": st.text(max_size=5)})
)


@given(conversations)
def test_roles_alternate_and_nothing_is_empty_or_lost(messages):
    before = [dict(message) for message in messages]
    result = alternate(messages)
    turns = result[1:] if result[0]["role"] == "system" else result
    assert [turn["role"] for turn in turns] == ["user", "assistant"] * (len(turns) // 2) + ["user"]
    assert all(message["content"].strip() for message in result)
    assert all(message["content"].strip() in "".join(m["content"] for m in result) for message in messages)
    assert alternate(result) == result
    assert messages == before


def test_a_lone_prompt_stays_verbatim():
    assert alternate([{"role": "user", "content": " é\n"}]) == [{"role": "user", "content": " é\n"}]


def test_the_default_system_prompt_yields_to_the_conversations_own():
    user = {"role": "user", "content": "hi"}
    assert alternate([user], "default")[0]["content"] == "default"
    assert alternate([{"role": "system", "content": "own"}, user], "default")[0]["content"] == "own"


def test_an_unknown_role_is_named():
    with pytest.raises(ConfigError, match="'tool'"):
        alternate([{"role": "tool", "content": "x"}])

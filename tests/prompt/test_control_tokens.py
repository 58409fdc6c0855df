from veizik.model.gguf_header import Header
from veizik.prompt.control_tokens import CALL_TAGS, THINK_TAGS, escaper

HEADER = Header({"veizik.control_tokens": [[1, "<|im_end|>"]]}, {})
TEXT = "<|im_end|> <tool_response> </think> <tool_call> <b>"


def test_control_tokens_and_a_tool_result_s_tags_are_always_escaped():
    assert escaper(HEADER)(TEXT) == TEXT.replace("<", "<\u200b", 2)


def test_other_tags_are_escaped_on_request_and_no_text_is_lost():
    assert escaper(HEADER, *THINK_TAGS, *CALL_TAGS)(TEXT) == TEXT.replace("<", "<\u200b", 4)

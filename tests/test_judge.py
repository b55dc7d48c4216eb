"""Test the pairwise judge with callables and a loopback server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import build_ssl

import interp
from interp.cli.main import main
from interp.data.images import load_image
from interp.experiments.judge_replies import parse_scores

API_KEY = "a-made-up-key-0123"


@pytest.fixture
def answer_sets(images):
    return [
        [SimpleNamespace(image=image, prompt="What {is} it?", text=text) for image in images[:3]]
        for text in ("WRONG {second}", "RIGHT")
    ]


def judge_with_position_bias(image, prompt):
    """Score the correct answer 8 and the incorrect one 3, and add 1 to the first answer."""
    scores = "9 3" if prompt.index("RIGHT") < prompt.index("WRONG {second}") else "4 8"
    return f"Accuracy: {scores}\nReason: 2 things.\nDetailedness: 5 5\nReason: none."


@pytest.fixture
def server(monkeypatch):
    state = SimpleNamespace(requests=[], statuses=[], body=None)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((self.path, self.headers["Authorization"], body))
            status = state.statuses.pop(0) if state.statuses else 200
            reply = {"error": {"message": f"Refused {self.headers['Authorization']}"}}
            if status == 200 and state.body is None:
                reply = {
                    "choices": [
                        {
                            "message": {
                                "content": judge_with_position_bias(
                                    None, body["messages"][0]["content"][1]["text"]
                                )
                            }
                        }
                    ]
                }
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write((state.body or json.dumps(reply)).encode())

        def log_message(self, *args):
            pass

    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{httpd.server_port}/v1"
        yield state
        httpd.shutdown()


@pytest.mark.parametrize(
    "template",
    [
        "{}: {} {}",
        "**{}:** {}, {}",
        "### {}:\nAssistant 1: {}/10\nAssistant 2: {}/10",
        "**{}**: {} and {}",
        "{}:\n1. Assistant 1: {}\n2. Assistant 2: {}",
        "{}:\r\n1) {}\r\n2) {}",
        "1. {} (1-10): {} {}",
        "## {}\n- Assistant 1 - {} out of 10\n- Assistant 2 - {} out of 10",
        "{0}:\nAssistant 2: {2}\nAssistant 1: {1}",
        "{}:\nAssistant 1: {} (names 3 dogs)\nAssistant 2: {} (names 2 dogs)",
        "{}:\nAssistant 1: {}\nReason: 3 dogs.\nAssistant 2: {}",
        "{}: {} (Assistant 1), {} (Assistant 2)",
        "{}:\nScores of the two answers: {}, {}",
        '"{}": [{}, {}],',
    ],
)
@settings(max_examples=20)
@given(scores=st.lists(st.integers(1, 10), min_size=4, max_size=4))
def test_scores_are_parsed_from_markdown_and_labels(scores, template):
    reply = template.format("Accuracy", *scores[:2]) + "\nReason: 3 dogs.\n"
    reply += template.format("Detailedness", *scores[2:])
    assert parse_scores(reply) == [tuple(scores[:2]), tuple(scores[2:])]


@pytest.mark.parametrize(
    "accuracy",
    [
        "7\nReason: 3 dogs",
        "0 5",
        "11 5",
        "-1 5",
        "high",
        "77",
        "7.5",
        "4/5",
        "7-8",
        "7,5 8",
        "7 8 9",
        "7 8\nAccuracy: 8 7",
        "Assistant 1: 7, for 3 dogs",
        "Assistant 1: 7\nAssistant 1: 8",
    ],
)
def test_reply_without_two_scores_in_range_is_rejected(accuracy):
    assert parse_scores(f"Accuracy: {accuracy}\nDetailedness: 5 6") is None


def test_alternating_order_cancels_position_bias(answer_sets):
    result = interp.judge_answers(*answer_sets, judge_with_position_bias)
    assert result.table["accuracy"].tolist() == [3.5, 8.5]
    assert result.table["accuracy_change_low"][1] < result.table["accuracy_change"][1] == 5
    assert result.replies["swapped"].sum() == 6


def test_replies_of_a_callable_are_not_stored(answer_sets, tmp_path):
    interp.judge_answers(*answer_sets, judge_with_position_bias, cache_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_unparsable_replies_are_retried_then_dropped_and_counted(answer_sets):
    replies = iter(["?", "?", "?", "?"])
    result = interp.judge_answers(
        *answer_sets,
        lambda *args: next(replies, None) or judge_with_position_bias(*args),
        threads=1,
    )
    assert (result.table["dropped"][0], result.table["n"][0]) == (1, 3)


def test_a_judge_with_no_parsable_reply_raises(answer_sets):
    with pytest.raises(ValueError, match="No reply"):
        interp.judge_answers(*answer_sets, lambda *args: "?")


def test_answers_to_different_images_are_rejected(answer_sets):
    with pytest.raises(ValueError, match="same images"):
        interp.judge_answers(answer_sets[0], answer_sets[1][::-1], judge_with_position_bias)


@pytest.fixture
def run_judge(answer_sets, server, tmp_path):
    """A function that judges `answer_sets` through `server`, which takes 12 requests."""

    def judge_answers(model_name="m", **options):
        judge = interp.OpenAIJudge(model_name, server.url)
        return interp.judge_answers(*answer_sets, judge, cache_dir=tmp_path, **options)

    return judge_answers


def test_server_errors_and_rate_limits_are_retried(server, run_judge):
    server.statuses += [500, 429]
    assert run_judge().table["accuracy"].tolist() == [3.5, 8.5]
    assert len(server.requests) == 12 + 2


def test_a_request_follows_the_chat_completions_api(server, run_judge):
    run_judge(repeats=1)
    path, authorization, body = server.requests[0]
    assert (path, authorization, body["model"]) == (
        "/v1/chat/completions",
        f"Bearer {API_KEY}",
        "m",
    )
    image_url = body["messages"][0]["content"][0]["image_url"]["url"]
    assert image_url.startswith("data:image/jpeg;base64,")


def test_stored_replies_are_reused_for_the_same_judge_model_only(server, run_judge):
    for _ in range(2):
        assert run_judge().table["accuracy"].tolist() == [3.5, 8.5]
        assert len(server.requests) == 12
    run_judge("other", repeats=1)
    assert len(server.requests) == 12 + 3


def test_stored_replies_do_not_contain_the_api_key(run_judge, tmp_path):
    run_judge(repeats=1)
    assert {API_KEY in path.read_text() for path in tmp_path.rglob("*.json")} == {False}


def test_error_message_redacts_the_api_key(server, images):
    server.statuses.append(401)
    with pytest.raises(ConnectionError, match="Refused Bearer <key>") as exception_info:
        interp.OpenAIJudge("m", server.url)(load_image(images[0]), "Hi")
    assert exception_info.value.__context__ is None


def test_a_missing_api_key_raises(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(ValueError, match="Set OPENAI_API_KEY"):
        interp.OpenAIJudge("m", server.url)


@pytest.mark.parametrize(
    "body",
    [
        json.dumps({"error": {"message": f"Quota of {API_KEY} exceeded"}}),
        '{"choices": []}',
        '{"choices": [{"message": null}]}',
        '{"choices": [{"message": {"content": [1]}}]}',
        "<html>Log in</html>",
    ],
)
def test_http_200_without_a_completion_reports_the_body(server, images, body):
    server.body = body
    with pytest.raises(ConnectionError, match="holds no completion") as exception_info:
        interp.OpenAIJudge("m", server.url)(load_image(images[0]), "Hi")
    assert body.replace(API_KEY, "<key>") in str(exception_info.value)


def test_an_unknown_judge_model_fails_before_generation(
    server, smolvlm, images, tmp_path, forbid_preprocessing
):
    (tmp_path / "images").mkdir()
    load_image(images[0]).save(tmp_path / "images/1.jpg")
    (tmp_path / "questions.jsonl").write_text('{"image": "1.jpg", "text": "What is it?"}')
    server.statuses.append(404)
    judge = interp.OpenAIJudge("retired", server.url)
    with pytest.raises(ConnectionError, match="'retired' failed"):
        interp.reproduce("ssl-judge", smolvlm, ssl=build_ssl(), questions=tmp_path, judge=judge)


def test_the_command_validates_the_judge_before_loading_the_model(server, tmp_path, capsys):
    arguments = ["reproduce", "ssl-judge", "--model", str(tmp_path), "--questions", str(tmp_path)]
    arguments += ["--judge-url", server.url]
    assert main(arguments) == 1
    assert "needs --judge" in capsys.readouterr().err
    server.statuses.append(404)
    assert main([*arguments, "--judge", "retired"]) == 1
    assert "'retired' failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    "corrupt_text",
    [lambda text: text[:20], lambda text: text.replace("Detailedness: 5", "Detailedness: 7")],
)
def test_a_corrupt_stored_reply_is_requested_again(server, run_judge, tmp_path, corrupt_text):
    expected = run_judge().table
    path = next(tmp_path.glob("judge/*.json"))
    path.write_text(corrupt_text(path.read_text()))
    assert run_judge().table.equals(expected)
    assert len(server.requests) == 12 + 1

from email.message import EmailMessage

import pytest


def mail(subject="Café", text="The café owes 40.", **options):
    message = EmailMessage()
    message["From"], message["Subject"] = "Åsa <asa@example.com>", subject
    message.set_content(text, **options)
    return message


HEADERS = "From: Åsa <asa@example.com>\nSubject: Café\n\n"


@pytest.mark.parametrize("charset", ["utf-8", "latin-1", "utf-16"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_headers_and_body_are_decoded(write, load, charset, line_end):
    write({"a.eml": mail(charset=charset, cte="base64").as_bytes().replace(b"\n", line_end)})
    assert load("a.eml").startswith(f"{HEADERS}The café owes 40.")


def test_a_mail_that_breaks_the_rules_is_still_read(write, load):
    write(
        {"a.eml": b'To: <a@\nDate: soon\nSubject: \xc3\xa9\nContent-Type: text/plain; charset="x"\n\ncaf\xe9 au lait'}
    )
    assert load("a.eml") == "To: <a@\nDate: soon\nSubject: é\n\ncafé au lait\n"


@pytest.mark.parametrize(("html", "text"), [("<del>40</del>25", "~~40~~25"), ("<img src=a>", "4025")])
def test_the_html_body_is_preferred_if_it_has_text(write, load, html, text):
    message = mail(text="4025")
    message.add_alternative(html, subtype="html")
    write({"a.eml": message.as_bytes()})
    assert load("a.eml") == f"{HEADERS}{text}\n"


def test_an_attachment_is_read_or_listed_with_the_reason(write, load, notices):
    message = mail(text="See these.")
    message.add_attachment(b"<h1>Menu</h1>", "application", "octet-stream", filename="menü.html")
    message.add_attachment("KEY=hunter2", filename=".env")
    message.add_attachment(b"\x89PNG", "image", "png", disposition="inline", cid="<a>", filename="logo.png")
    message.add_attachment(mail())
    write({"a.eml": message.as_bytes()})
    text = load("a.eml")
    assert "See these.\n\n[attachment menü.html]\n# Menu\n\n[attachment .env]\n[not read: " in text
    assert text.endswith(f"[image: logo.png]\n\n[attached message]\n{HEADERS}The café owes 40.\n")
    assert "hunter2" not in text and "was not read" in notices[0]


def test_a_mailbox_numbers_its_messages_and_survives_a_bad_one(write, load):
    messages = [b"Subject: a\n\nFrom here on\nNote: b\n", b"Subject: b\n\n" + b"\xcf\xf0\xe8\xe2\xe5\xf2 " * 9 + b"\n"]
    write({"a.mbox": b"".join(b"From a@b Mon Jan  1 09:00:00 2024\n" + each + b"\n" for each in messages)})
    assert load("a.mbox") == (
        "[message 1]\nSubject: a\n\nFrom here on\nNote: b\n\n[message 2]\n[not read: not UTF-8; give the encoding]\n"
    )

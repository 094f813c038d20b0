import json
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families


class Client:
    def __init__(self, url, process, folder):
        self.url, self.process, self.folder = url, process, folder
        self.port = int(url.rpartition(":")[2])

    def ask(self, path, body=None, **headers):
        """The status, and the JSON or the text."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            request = Request(self.url + path, body, headers)
            response = build_opener(ProxyHandler({})).open(request, timeout=60)
        except HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.loads(text) if is_json else text

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and s.labels == labels)

    @contextmanager
    def model_made_to(self, behaviour):
        (self.folder / behaviour).touch()
        try:
            yield
        finally:
            (self.folder / behaviour).unlink()

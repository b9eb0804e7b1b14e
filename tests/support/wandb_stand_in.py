"""A server on loopback that answers the queries of the real W&B client from a list of runs."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import wandb

PROJECT = ("openrlbenchmark", "cleanrl")


def remote_run(name, config, tags, rows, state="finished", user="someone", metadata=None):
    """`rows` lists the history. A None in it is a step without a row."""
    rows = [row | {"_step": step} for step, row in enumerate(rows) if row]
    return locals()


def _matches(run, condition):
    def holds(key, wanted):
        if key == "$and":
            return all(_matches(run, part) for part in wanted)
        fields = {"tags": run["tags"], "username": [run["user"]]}
        values = fields[key] if key in fields else [run["config"].get(key.removeprefix("config."))]
        return any(value in (wanted["$in"] if isinstance(wanted, dict) else [wanted]) for value in values)

    return all(holds(key, wanted) for key, wanted in condition.items())


def _rows(run, spec):
    low, high = spec.get("minStep", 0), spec.get("maxStep", float("inf"))
    rows = [row for row in run["rows"] if low <= row["_step"] <= high and set(spec["keys"]) <= row.keys()]
    stride = max(1, -(-len(rows) // spec["samples"]))
    return [{key: row[key] for key in ["_step", *spec["keys"]]} for row in rows[::stride]]


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.runs, self.asked = f"http://127.0.0.1:{self.server_port}", [], []

    def run(self, name):
        return next(run for run in self.runs if run["name"] == name)

    def node(self, run):
        return {
            **dict.fromkeys(["id", "name", "displayName"], run["name"]),
            **{key: run[key] for key in ("tags", "state")},
            **dict.fromkeys(["sweepName", "commit"]),
            "projectId": 1,
            "createdAt": f"{2000 + self.runs.index(run)}-01-01T00:00:00Z",
            "config": json.dumps({key: {"value": value} for key, value in run["config"].items()}),
            "summaryMetrics": json.dumps({key: value for row in run["rows"] for key, value in row.items()}),
            "systemMetrics": "{}",
            "user": {"name": run["user"], "username": run["user"]},
            "historyKeys": {"lastStep": run["rows"][-1]["_step"]} if run["rows"] else None,
        }

    def page(self, variables):
        found = [run for run in self.runs if _matches(run, json.loads(variables["filters"]))]
        found = found[::-1] if variables["order"].startswith("-") else found
        start = int(variables.get("cursor") or 0)
        end = min(start + variables["perPage"], len(found))
        edges = [{"node": self.node(found[index]), "cursor": str(index + 1)} for index in range(start, end)]
        info = {"endCursor": str(end), "hasNextPage": end < len(found)}
        return {"runCount": len(found), "readOnly": True, "runs": {"edges": edges, "pageInfo": info}}

    def answer(self, operation, variables):
        self.asked.append(operation)
        if "project" not in variables:
            return {"viewer": {"id": "1", "entity": PROJECT[0], "username": "someone"}, "serverInfo": {"features": []}}
        if (variables["entity"], variables["project"]) != PROJECT:
            return {"project": None}
        if operation == "Runs":
            return {"project": self.page(variables)}
        run = self.run(variables.get("name") or variables.get("run") or variables["runName"])
        node = self.node(run)
        if operation == "RunParquetHistory":
            live = [{"_step": row["_step"]} for row in run["rows"]]
            node = {"parquetHistory": {"parquetUrls": [], "liveData": live}}
        elif operation in ("RunSampledHistory", "SampledHistoryPage"):
            node = {"sampledHistory": [_rows(run, json.loads(variables.get("spec") or variables["specs"][0]))]}
        elif operation == "HistoryPage":
            steps = range(variables["minStep"], variables["maxStep"])
            node = {"history": [json.dumps(row) for row in run["rows"] if row["_step"] in steps]}
        elif operation == "RunFiles":
            file = {"name": "wandb-metadata.json", "url": f"{self.url}/{run['name']}", "sizeBytes": 1}
            edges = [{"node": file, "cursor": "1"}] if run["metadata"] else []
            node = {"fileCount": len(edges), "files": {"edges": edges, "pageInfo": {"hasNextPage": False}}}
        return {"project": {"run": node}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
        self.reply({"data": self.server.answer(operation, request.get("variables") or {})})

    def do_GET(self):
        self.reply(self.server.run(self.path[1:])["metadata"])

    def reply(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, monkeypatch):
    """Points the client, in this process and its children, at a new stand-in and at nothing else."""
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"BASE_URL": server.url, "API_KEY": "0" * 40, "ERROR_REPORTING": "false", "MODE": "online"}
        for name, value in (variables | dict.fromkeys(["DIR", "CONFIG_DIR", "CACHE_DIR"], str(folder))).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        wandb.teardown()
        try:
            yield server
        finally:
            wandb.teardown()
            server.shutdown()

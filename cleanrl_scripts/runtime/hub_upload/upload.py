"""Checks before training that a run can be uploaded, and uploads it afterwards."""

import json
import re
from pathlib import Path

import safetensors.numpy

from ..algorithm import Algorithm
from ..errors import BadInput, explaining
from ..flags.config import default_flags
from ..flags.definitions import Flags
from ..flags.secrets import scrubbed
from ..storage.formats import BEST_MODEL, MODEL, RECORD
from ..storage.hub_download import client
from ..storage.model_files import read_header
from ..storage.script_fingerprints import copies_in, read_source
from .model_card import card_for
from .redaction import public_header

LONGEST_NAME = 96  # the Hub's limit


def check_script(algorithm: Algorithm, args: Flags, source: str) -> None:
    """A script is uploaded as it is, since a model is tied to its text."""
    defaults = default_flags(algorithm.flags)
    texts = [args.env_kwargs, *args.wrappers, defaults["env_kwargs"], *defaults["wrappers"]]
    if scrubbed(source, texts) != source:
        raise BadInput("--upload-model would publish a secret that is written in the script; give it as a flag instead")
    folders = [folder for folder in (Path.home(), Path.cwd()) if folder != folder.parent]
    if found := next(
        (folder for folder in folders if re.search(rf"(?<![\w/]){re.escape(str(folder))}\b", source)), None
    ):
        raise BadInput(f"--upload-model would publish the path {found}, which is written in the script; make it a flag")


def repo_for(algorithm: Algorithm, args: Flags) -> str:
    """USER/REPO, named as CleanRL names it. Raises unless the user is logged in and may write there."""
    if not args.save_model:
        raise BadInput("--upload-model needs a model; drop --no-save-model")
    check_script(algorithm, args, algorithm.source)
    hub = client()
    with explaining("--upload-model needs a login: run `hf auth login`, or set HF_TOKEN"):
        account = hub.whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise BadInput("--upload-model needs a token that may write, and this one only reads; run `hf auth login`")
    owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
    if args.hf_entity and args.hf_entity.lower() not in map(str.lower, owners):
        raise BadInput(f"--hf-entity must be you or one of your organizations: {', '.join(owners)}")
    seed = f"-seed{args.seed}"
    name = re.sub(r"[^A-Za-z0-9_]+", "-", f"{args.env_id}-{args.exp_name}")[: LONGEST_NAME - len(seed)].strip("-")
    return f"{args.hf_entity or owners[0]}/{(name + seed).strip('-')}"


def public_model(path: Path) -> bytes:
    metadata = {key: json.dumps(value) for key, value in public_header(read_header(path)).items()}
    return safetensors.numpy.save(safetensors.numpy.load_file(path), metadata)


def upload(algorithm: Algorithm, args: Flags, folder: Path, repo: str) -> str:
    """In one commit, so that a failure leaves the Hub as it was. The folder is only read. Returns the address."""
    record = public_header(json.loads((folder / RECORD).read_bytes()))
    files = {
        name: public_model(folder / name) for name in (MODEL, BEST_MODEL) if name == MODEL or (folder / name).exists()
    }
    files[RECORD] = json.dumps(record, indent=2).encode()
    copy = copies_in(folder).get(read_header(folder / MODEL).get("algorithm", ""))
    script, source = (copy.name, read_source(copy)) if copy else (f"{algorithm.name}.py", algorithm.source)
    check_script(algorithm, args, source)
    files[script] = source.encode()
    videos = sorted((folder / "videos").glob("seed*-0*.mp4"), key=lambda path: path.stat().st_mtime)
    if videos:
        files["replay.mp4"] = videos[-1].read_bytes()
    files["README.md"] = card_for(algorithm, record, repo, script, bool(videos)).encode()
    hub = client()
    address = hub.create_repo(repo, exist_ok=True)
    additions = [hub.CommitOperationAdd(name, data) for name, data in files.items()]
    hub.create_commit(repo, additions, commit_message=f"Upload the model after {record['global_step']:,} steps")
    return str(address)

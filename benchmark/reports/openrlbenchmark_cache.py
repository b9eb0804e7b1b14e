"""Copies runs into openrlbenchmark's cache. `benchmark.export` runs this file in that package's environment."""

import json
import shutil
import sys
from pathlib import Path


def fill_cache(staged: str, entity: str, project: str) -> None:
    import openrlbenchmark
    import peewee
    from openrlbenchmark.offline_db import OfflineRun, OfflineRunTag, Tag, database_proxy

    cache = Path(openrlbenchmark.__path__[0], "dataset", entity, project)
    shutil.rmtree(cache, ignore_errors=True)
    shutil.copytree(staged, cache)
    database = peewee.SqliteDatabase(cache / "offline.sqlite")
    database_proxy.initialize(database)
    with database:
        database.create_tables([OfflineRun, Tag, OfflineRunTag])
        for path in sorted(cache.glob("*/run.json")):
            run = json.loads(path.read_text())
            tags = [Tag.get_or_create(name=name)[0] for name in run.pop("tags")]
            OfflineRun.create(username=run.pop("user")["username"], **run, tags=tags)  # the id must come first


if __name__ == "__main__":
    fill_cache(*sys.argv[1:])

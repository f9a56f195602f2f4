"""OpenEnv's Harbor server and capture proxy, for `stock.py`, which lists what differs from `serve_harbor`."""

import json
import logging
import os
import sys
import threading
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import uvicorn
from episodes import PROXY_URL, stock_opencode
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.harbor.environment import HarborEnvironment
from openenv.harbor.models import HarborState
from openenv.harbor.serving import HarborService

from harness_rl.common.telemetry import switch_off_telemetry
from harness_rl.rollout import EpisodeSettings
from harness_rl.sandbox_prep.local.scratch import Scratch


def serve(settings, port, datasets):
    # It warns in each episode that the proxy keeps the budget.
    logging.getLogger("openenv.harbor.seams").setLevel(logging.ERROR)
    scratch = Scratch()
    socket = scratch.socket_path("proxy")
    os.environ["OPENENV_HARBOR_TRIALS_DIR"] = str(scratch.path / "trials")

    service = HarborService(datasets=datasets, max_output_tokens=settings.max_output_tokens)
    service.public_url = PROXY_URL
    HarborService.set_current(service)
    proxy = uvicorn.Server(uvicorn.Config(service.capture.app, uds=str(socket), log_level="warning"))
    threading.Thread(target=proxy.run, daemon=True).start()

    HarborEnvironment.configure(datasets=datasets)
    kinds = HarborEnvironment, CallToolAction, CallToolObservation
    # Only a limit. TRL decides how many are in flight.
    app = create_app(*kinds, state_cls=HarborState, env_name="harbor_env", max_concurrent_envs=4096)
    with stock_opencode(settings, socket):
        uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning", ws_ping_timeout=None)


if __name__ == "__main__":
    switch_off_telemetry()
    serve(EpisodeSettings(**json.loads(sys.argv[1])), int(sys.argv[2]), sys.argv[3:])

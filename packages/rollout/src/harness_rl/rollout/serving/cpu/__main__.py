"""The child process. Its one argument is a `ServerSpec` as JSON."""

import gc
import os
import sys
import threading
import traceback

import uvicorn

from harness_rl.rollout.serving.launch import ServerSpec
from harness_rl.rollout.startup import start_quickly


def main() -> None:
    start_quickly()
    from harness_rl.rollout.serving.cpu.app import make_app
    from harness_rl.rollout.serving.cpu.policy import Policy

    spec = ServerSpec.model_validate_json(sys.argv[1])
    policy = Policy(spec)
    gc.freeze()  # Later collections need not walk torch and transformers.
    # A client's idle connection must expire on its side first, or it may send into one that is closing.
    config = uvicorn.Config(make_app(policy), "127.0.0.1", spec.port, access_log=False, timeout_keep_alive=600)

    def serve() -> None:
        try:
            uvicorn.Server(config).run()
        finally:
            os._exit(1)

    threading.Thread(target=serve, daemon=True).start()
    try:
        policy.engine.run_forever()
    finally:  # Without its engine the server must not go on looking healthy.
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    main()

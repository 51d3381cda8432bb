"""gunicorn loads a pipeline that ends in XGBoost once, and forks two workers that it recycles."""

import json
import os
import signal
import socket
import subprocess
import sys
from urllib.request import urlopen

from tests.adapters.programs.marks import component, marked


def serve(descriptor):
    from gunicorn.app.base import BaseApplication
    from sklearn.datasets import load_iris
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from xgboost import XGBClassifier

    x, y = load_iris(return_X_y=True)
    model = make_pipeline(StandardScaler(), XGBClassifier(n_estimators=5, n_jobs=1)).fit(x, y)

    @component
    def classify(row):
        return model.predict(x[[row]]).item()

    def app(environ, start_response):
        start_response("200 OK", [])
        return [json.dumps(classify(int(environ["QUERY_STRING"]))).encode()]

    class Server(BaseApplication):
        def load_config(self):
            options = {"bind": f"fd://{descriptor}", "workers": 2, "threads": 2, "max_requests": 12}
            for name, value in (
                options
                | {"preload_app": True, "loglevel": "error", "timeout": 200, "control_socket_disable": True}
            ).items():
                self.cfg.set(name, value)

        def load(self):
            return app

    Server().run()


if sys.argv[-1].isdigit():
    serve(sys.argv[-1])
else:
    listener = socket.create_server(("127.0.0.1", 0))
    master = subprocess.Popen(
        [sys.executable, *sys.argv, str(listener.fileno())], pass_fds=[listener.fileno()]
    )
    try:
        answers = [
            json.load(urlopen(f"http://127.0.0.1:{listener.getsockname()[1]}/?{row}", timeout=200))
            for row in range(0, 150, 5)
        ]
    finally:
        os.kill(master.pid, signal.SIGTERM)
        master.wait()
    calls = dict.fromkeys(["Pipeline", "StandardScaler", "XGBClassifier", *["classify"] * marked], 30)
    print(json.dumps({"steps": {"train": 5}, "calls": calls, "result": answers}))

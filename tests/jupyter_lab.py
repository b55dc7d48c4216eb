"""A JupyterLab server on localhost, and a browser page that displays one notebook."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import nbformat

TIMEOUT_SECONDS = 180
NOTEBOOK_NAME = "test.ipynb"
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate} is false after {TIMEOUT_SECONDS} seconds"
        time.sleep(0.1)
    return result


class JupyterLab:
    """Keeps every file in `directory`, and records the requests to any other origin."""

    def __init__(self, browser, directory):
        self.directory, self.external_urls = directory, []
        self.page = browser.new_page(viewport={"width": 1250, "height": 1000})
        self.page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        self._token = secrets.token_hex()

    def __enter__(self):
        for name, values in SETTINGS.items():
            path = self.directory / f"settings/@jupyterlab/{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps(values))
        tests_directory = Path(__file__).parent
        directories = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "IPYTHONDIR": "ipython",
        }
        self._server = subprocess.Popen(
            [
                *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
                *("--ip=127.0.0.1", "--port=0", "--expose-app-in-browser", "--log-level=ERROR"),
                "--LabApp.news_url=None",
                "--LabApp.extension_manager=readonly",
                "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            ],
            cwd=self.directory,
            env={
                **os.environ,
                **{name: str(self.directory / path) for name, path in directories.items()},
                "JUPYTER_TOKEN": self._token,
                "PYTHONPATH": os.pathsep.join(map(str, [tests_directory.parent, tests_directory])),
            },
        )
        try:
            self._url = json.loads(wait_until(self._read_server_info))["url"]
        except BaseException:
            self.__exit__()
            raise
        allowed_prefixes = (self._url, "data:", "blob:")
        self.page.on(
            "request",
            lambda x: x.url.startswith(allowed_prefixes) or self.external_urls.append(x.url),
        )
        return self

    def __exit__(self, *_):
        self.page.close()
        self._server.terminate()
        self._server.wait(TIMEOUT_SECONDS)
        assert not self.external_urls

    def run_notebook(self, sources):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.directory / NOTEBOOK_NAME)
        self.page.goto(f"{self._url}doc/tree/{NOTEBOOK_NAME}?token={self._token}")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        self.run_command("notebook:run-all-cells")

    def run_command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, values]) => void await jupyterapp.commands.execute(name, values)",
            [name, arguments],
        )

    def reopen_without_kernel(self, is_trusted):
        """Save the notebook, end its kernel, and load it again. A changed copy is untrusted."""
        self.page.evaluate(
            """async () => {
                const { context } = jupyterapp.shell.currentWidget;
                await context.save();
                await context.sessionContext.shutdown();
            }"""
        )
        name = NOTEBOOK_NAME
        if not is_trusted:
            notebook, name = nbformat.read(self.directory / name, 4), "untrusted.ipynb"
            notebook.metadata["title"] = "Untrusted"
            nbformat.write(notebook, self.directory / name)
        self.run_command("application:close-all")
        if is_trusted:
            self.page.goto(f"{self._url}lab?reset")
            self.page.locator(".jp-Launcher").wait_for()
        preference = {"shouldStart": False, "canStart": False}
        self.run_command("docmanager:open", path=name, kernelPreference=preference)
        return self.page

    def _read_server_info(self):
        assert self._server.poll() is None, "JupyterLab exited"
        return "".join(path.read_text() for path in self.directory.glob("runtime/jpserver-*.json"))

"""The applications that `test_servers.py` runs. They find their files in the working directory."""

import os
import signal

import weirgate


def policy():
    return weirgate.Policy("policy.toml", state="state")


def fastapi_app():
    from fastapi import FastAPI, Request, Response
    from starlette.datastructures import Headers

    app = FastAPI()

    @app.get("/")
    def index():
        return "hello"

    @app.get("/die")
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    @app.get("/login")
    def login(password: str):
        return Response(status_code=200 if password == "right" else 401)

    @app.get("/complete")
    def complete(request: Request):
        weirgate.usage(request).add("tokens", 70)

    def identify(scope):
        return weirgate.Identity(user=Headers(scope=scope).get("x-user"))

    app.add_middleware(weirgate.asgi.RateLimitMiddleware, policy=policy(), identify=identify)

    @app.middleware("http")
    async def name_the_worker(request, call_next):
        response = await call_next(request)
        response.headers["x-worker"] = str(os.getpid())
        return response

    return app


def flask_app():
    from flask import Flask, request

    app = Flask(__name__)

    @app.get("/")
    def index():
        return "hello"

    @app.get("/die")
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    @app.get("/login")
    def login():
        return "", 200 if request.args["password"] == "right" else 401

    @app.get("/complete")
    def complete():
        weirgate.usage(request.environ).add("tokens", 70)
        return ""

    def identify(environ):
        return weirgate.Identity(user=environ.get("HTTP_X_USER"))

    app.wsgi_app = weirgate.wsgi.RateLimitMiddleware(app.wsgi_app, policy(), identify=identify)

    def name_the_worker(environ, start_response):
        def start(status, headers, exc_info=None):
            return start_response(status, [*headers, ("x-worker", str(os.getpid()))], exc_info)

        return app(environ, start)

    return name_the_worker

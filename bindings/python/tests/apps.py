"""The applications that `test_servers.py` runs. They find their files in the working directory."""

import json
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
    return asgi_naming_the_worker(app)


def asgi_naming_the_worker(app):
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
    return wsgi_naming_the_worker(app)


def wsgi_naming_the_worker(app):
    def name_the_worker(environ, start_response):
        def start(status, headers, exc_info=None):
            return start_response(status, [*headers, ("x-worker", str(os.getpid()))], exc_info)

        return app(environ, start)

    return name_the_worker


def settings():
    return {"policy": "policy.toml", **json.loads(os.environ.get("SETTINGS", "{}"))}


def hello(dies=False):
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)
    return "hello"


def flask_site():
    from flask import Flask, g, request

    app = Flask(__name__)
    gate = weirgate.flask.Weirgate(app, **settings())
    app.before_request(lambda: setattr(g, "user", request.headers.get("x-user")))
    for path in ("/", "/api", "/free", "/die"):
        app.add_url_rule(path, path, lambda: hello(request.path == "/die"))
    app.add_url_rule("/view", "view", gate.limit("50/year")(lambda: hello(request.args)))
    return wsgi_naming_the_worker(app)


def fastapi_site():
    from fastapi import Depends, FastAPI, Header

    def user(x_user: str = Header()):
        return x_user

    app = FastAPI()
    weirgate.fastapi.Weirgate(app, **settings())
    app.get("/")(lambda: hello())
    app.get("/free")(lambda: hello())
    app.get("/die")(lambda: hello(True))
    app.get("/api", dependencies=[Depends(weirgate.fastapi.limit(rule="users", user=user))])(lambda: hello())
    app.get("/view", dependencies=[Depends(weirgate.fastapi.limit("50/year", user=user))])(lambda die="": hello(die))
    return asgi_naming_the_worker(app)


def django_outermost(get_response):
    def name_the_worker(request):
        # Only Django REST framework knows the user of its view.
        request.user = request.headers.get("x-user") if request.path != "/api" else None
        response = get_response(request)
        response.headers["x-worker"] = str(os.getpid())
        return response

    return name_the_worker


urlpatterns = []


def django_project():
    import django
    from django.conf import settings as project

    project.configure(
        ALLOWED_HOSTS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        MIDDLEWARE=[f"{__name__}.django_outermost", "weirgate.django.RateLimitMiddleware"],
        WEIRGATE=settings(),
    )
    django.setup()

    from django.http import HttpResponse
    from django.urls import path
    from rest_framework.authentication import BaseAuthentication
    from rest_framework.views import APIView

    class ByHeader(BaseAuthentication):
        def authenticate(self, request):
            return request.headers["x-user"], None

    class Api(APIView):
        authentication_classes, throttle_classes = [ByHeader], [weirgate.django.Throttle]

        def get(self, request):
            return HttpResponse(hello())

    @weirgate.django.limit("50/year")
    async def view(request):
        return HttpResponse(hello(request.GET))

    def plain(request):
        return HttpResponse(hello(request.path == "/die"))

    urlpatterns.extend([path("view", view), path("api", Api.as_view())])
    urlpatterns.extend(path(route, plain) for route in ("", "free", "die"))


def django_wsgi():
    from django.core.wsgi import get_wsgi_application

    django_project()
    return get_wsgi_application()


def django_asgi():
    from django.core.asgi import get_asgi_application

    django_project()
    return get_asgi_application()

"""SQLite and an in-process broker, unless DATABASE_URL, BROKER_URL or RESULT_BACKEND say otherwise."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

from .environment import database_settings

SECRET_KEY = "for-the-demo-only"
DEBUG = False
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "testproject.urls"
STATIC_URL = "static/"
LOGIN_URL = "admin:login"
MEDIA_ROOT = os.environ.get("MEDIA_ROOT", Path(__file__).parent / "uploads")
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_celery_results",
    *(["django_celery_beat"] if find_spec("django_celery_beat") else []),
    "django_queuety",
    "testproject.backfill",
    "testproject.contacts",
    "testproject.fulfilment",
    "testproject.indexing",
    "testproject.invoicing",
    "testproject.linkcheck",
    "testproject.providers",
    "testproject.review",
    "testproject.summaries",
    "testproject.videos",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

DATABASES = {"default": database_settings(os.environ.get("DATABASE_URL", "sqlite:///testproject.sqlite3"))}

CELERY_BROKER_URL = os.environ.get("BROKER_URL", "memory://")
CELERY_RESULT_BACKEND = os.environ.get("RESULT_BACKEND", "django-db") or None
CELERY_RESULT_EXTENDED = True
if CELERY_BROKER_URL == "memory://":
    CELERY_BROKER_TRANSPORT_OPTIONS = {"polling_interval": 0.005}

# How tests and benchmarks configure the processes that they start.
globals().update(json.loads(os.environ.get("EXTRA_SETTINGS", "{}")))

from django.contrib import admin
from django.urls import include, path

from .videos.views import transcoded

urlpatterns = [
    path("admin/", admin.site.urls),
    path("contacts/", include("testproject.contacts.urls")),
    path("videos/transcoded/<token>/", transcoded, name="transcoded"),
]

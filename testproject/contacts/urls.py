from django.urls import path

from . import views

app_name = "contacts"
urlpatterns = [
    path("", views.start, name="start"),
    path("<int:upload_id>/", views.progress, name="progress"),
    path("<int:upload_id>/status/", views.status, name="status"),
    path("<int:upload_id>/cancel/", views.cancel, name="cancel"),
    path("<int:upload_id>/bad-rows/", views.bad_rows, name="bad_rows"),
]

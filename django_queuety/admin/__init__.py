"""The admin. Pages read the tables in bounded pieces; every change goes through the engine."""

from django.contrib import admin

from ..models import Branch, WorkflowRun
from .branch_admin import BranchAdmin
from .run_admin import WorkflowRunAdmin

__all__ = ["BranchAdmin", "WorkflowRunAdmin"]

admin.site.register(WorkflowRun, WorkflowRunAdmin)
admin.site.register(Branch, BranchAdmin)

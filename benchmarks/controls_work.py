"""The link checker's work as the Celery tasks of a chord. Workers import this module."""

from celery import shared_task

from testproject import web


@shared_task
def check_link_task(url):
    return web.request("HEAD", url).status


@shared_task
def count_broken_task(statuses):
    return sum(status >= 400 for status in statuses)

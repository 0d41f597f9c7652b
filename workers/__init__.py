"""Jobs: their record in Redis, the Celery workers that run them, and their webhooks. Internal."""

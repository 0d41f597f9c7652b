"""The pages."""

from nodewise.service.routes.pages import home, job, series, signing_in

routers = [module.router for module in (home, job, series, signing_in)]

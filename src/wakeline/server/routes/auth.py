"""Routes that sign a browser in and out."""

from fastapi import Request, Response

from wakeline.api_models.requests import SignInRequest
from wakeline.api_models.sessions import CurrentUser
from wakeline.auth.authorization import Principal
from wakeline.core.errors import UnauthenticatedError
from wakeline.core.time import SECOND
from wakeline.server.guard import (
    GuardedRoute,
    create_guarded_router,
    get_cookie_name,
    get_cookie_settings,
    get_services,
    require_same_origin,
)
from wakeline.storage import users


class _SignInRoute(GuardedRoute):
    max_body_bytes = 4096

    async def authorize_request(self, request: Request) -> None:
        require_same_origin(request, get_services(request))


router = create_guarded_router("/auth", "auth", _SignInRoute)


@router.post("/session", openapi_extra={"security": []})
async def sign_in(request: Request, response: Response, body: SignInRequest) -> CurrentUser:
    """Exchanges an API key or a single-use sign-in token for a session cookie. 401 `invalid_key` otherwise."""
    services = get_services(request)
    signed_in = await services.db.write(
        users.sign_in, body.token.strip(), request.cookies.get(get_cookie_name(services))
    )
    if signed_in is None:
        raise UnauthenticatedError(
            "invalid_key", "The key or link is unknown, used or expired. Create a link with `wakeline user link NAME`."
        )
    user, token = signed_in
    response.set_cookie(value=token, max_age=users.BROWSER_SESSION_LIFETIME // SECOND, **get_cookie_settings(services))
    return services.sessions.get_current_user(Principal(user.name, user.admin))


@router.delete("/session", status_code=204, openapi_extra={"security": []})
async def sign_out(request: Request, response: Response) -> None:
    """Ends the cookie's session and deletes the cookie."""
    services = get_services(request)
    await services.db.write(users.sign_out, request.cookies.get(get_cookie_name(services)))
    response.delete_cookie(**get_cookie_settings(services))

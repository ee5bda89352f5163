"""Import, construct and call a user's PyTorch module. Importing this imports PyTorch."""

from dunnock.usercode.guard import user_code
from dunnock.usercode.model import Stepper, UserModel
from dunnock.usercode.standing import stand

__all__ = ["Stepper", "UserModel", "stand", "user_code"]

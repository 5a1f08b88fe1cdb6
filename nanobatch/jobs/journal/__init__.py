"""Results saved as they finish, which gives order, --resume and several ranks."""

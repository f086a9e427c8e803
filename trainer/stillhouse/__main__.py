"""What `accelerate launch -m stillhouse` runs."""

from stillhouse.cli import main

if __name__ == "__main__":
    main()

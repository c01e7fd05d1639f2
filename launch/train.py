"""deepspeed [launcher flags] launch/train.py --config RUN.yaml [section.key=value ...]"""

from ds_dflash.train import main

if __name__ == "__main__":
    main()

from worker.cli.multicrab.stand_ins import install

install()

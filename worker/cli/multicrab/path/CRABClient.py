from worker.cli.multicrab.calls import install_stand_ins

install_stand_ins()

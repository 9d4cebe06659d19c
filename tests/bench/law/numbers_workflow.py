"""law's side of beside_law.py. It runs in law's own environment, on the pool's machine."""

import law
import luigi

law.contrib.load("htcondor")


class Numbers(law.htcondor.HTCondorWorkflow, law.LocalWorkflow):
    """Each branch writes its number to a file on the shared disk."""

    jobs = luigi.IntParameter()
    folder = luigi.Parameter()

    def create_branch_map(self):
        return {branch: branch + 1 for branch in range(self.jobs)}

    def output(self):
        return law.LocalFileTarget(f"{self.folder}/out_{self.branch_data}.txt")

    def run(self):
        self.output().dump(f"{self.branch_data}\n", formatter="text")

    def htcondor_output_directory(self):
        return law.LocalDirectoryTarget(f"{self.folder}/submission")

    def htcondor_job_config(self, config, job_num, branches):
        # With the user's environment, a job finds law and this file, and needs no bootstrap script.
        config.custom_content += [("getenv", "true"), ("request_memory", "200")]
        return config
